# Runs tests against Soft-RoCE on GitHub Actions. Copy the guest folder into your repository and
# this file to .github/workflows/, then put your own build and test commands in.
# This workflow passes actionlint, but it has not been run on GitHub.
name: Soft-RoCE

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The default kernel is a Debian package, which Ubuntu's archive does not have.
    container: debian:bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4

      - name: Install the runner's packages and your own
        run: guest/install perftest

      # Build here, on the host: emulation is slow, and guests see the results.

      - name: Test in one guest
        run: guest/run --output results -- sh -c 'ibv_devinfo -v >results/device.txt'

      - name: Test between two guests
        # The client tries again because both commands start at the same time.
        run: |
          guest/run --timeout 300 --peer 'ib_write_bw -x 1 -n 100' -- \
            sh -c 'until ib_write_bw -x 1 -n 100 192.0.2.2; do sleep 1; done'

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: results
