# Each name that is built, and the program of which it is a copy.
names = {
  'doca_storage_zero_copy_initiator_comch': 'initiator_comch',
  'doca_storage_zero_copy_comch_to_rdma': 'comch_to_rdma',
  'doca_storage_zero_copy_target_rdma': 'target_rdma',
  'doca_storage_initiator_comch': 'initiator_comch',
  'doca_storage_comch_to_rdma_zero_copy': 'comch_to_rdma',
  'doca_storage_target_rdma': 'target_rdma',
}

cargo = find_program('cargo', native: true, required: false)
if not cargo.found()
  error('There is no cargo on the PATH; install Rust 1.94 or later')
endif
cpu = get_option('enable_cross_compilation_to_dpu') ? 'aarch64' : host_machine.cpu_family()
profile = get_option('buildtype') == 'debug' ? 'dev' : 'release'
sdk = run_command(find_program('find-doca'), cpu, get_option('pkg_config_path'), check: false)
has_doca = sdk.returncode() == 0

outputs = []
copies = []
foreach name, program : names
  outputs += name
  copies += name + '=' + program
endforeach

# A list of dependencies, not a step that always runs: `sudo ninja install` then needs no cargo.
custom_target(
  'storage',
  output: outputs,
  depfile: 'storage.d',
  command: [
    find_program('build'), '@OUTDIR@', '@DEPFILE@', cargo.full_path(), cpu, profile,
    has_doca ? sdk.stdout().strip() : 'none', copies,
  ],
  console: true,
  build_by_default: true,
  install: true,
  install_dir: get_option('bindir'),
)

summary({'CPU': cpu, 'Cargo profile': profile, 'DOCA': has_doca}, bool_yn: true)
