# Takes the build commands of NVIDIA's DOCA applications, and has cargo do the work.
project('zcstore', meson_version: '>= 0.61.2', default_options: ['buildtype=release'])

if get_option('enable_all_applications') or get_option('enable_storage')
  subdir('storage')
else
  warning('Nothing will be built; add -Denable_storage=true')
endif
