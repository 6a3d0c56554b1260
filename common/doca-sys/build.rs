//! Finds the DOCA SDK with pkg-config, and runs bindgen on it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "doca")]
    if let Err(why) = sdk::bind() {
        println!("cargo::error={}", why.replace('\n', " "));
    }
}

#[cfg(feature = "doca")]
mod sdk {
    use std::env;
    use std::path::{Path, PathBuf};

    const PREFIX: &str = "/opt/mellanox/doca";
    const HEADERS: &str = "buf buf_inventory comch comch_consumer comch_producer ctx dev error log \
        mmap pe rdma types version";

    pub fn bind() -> Result<(), String> {
        // Some installations have only the umbrella package.
        let packages = [&["doca-common", "doca-comch", "doca-rdma"][..], &["doca"]];
        let names = packages.into_iter().find_map(locate).ok_or(
            "the `doca` feature needs pkg-config and the DOCA SDK, 2.9 to 3.x, and did not find \
             them. Install libdoca-sdk-common-dev, libdoca-sdk-comch-dev and libdoca-sdk-rdma-dev, \
             or add the folder of doca-common.pc to PKG_CONFIG_PATH, or build without the feature.",
        )?;

        let mut includes = Vec::new();
        for name in names {
            let library = pkg_config::probe_library(&name).map_err(|error| error.to_string())?;
            let mut numbers = library.version.split('.').map(|it| it.parse().unwrap_or(0));
            if !((2, 9)..(4, 0))
                .contains(&(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)))
            {
                return Err(format!(
                    "zcstore needs DOCA 2.9 to 3.x, and {name} is {}",
                    library.version
                ));
            }
            includes.extend(library.include_paths);
        }

        let source: String =
            HEADERS.split_whitespace().map(|name| format!("#include <doca_{name}.h>\n")).collect();
        let bindings = bindgen::builder()
            .header_contents("zcstore.h", &source)
            // Without it, every RDMA call is marked as deprecated.
            .clang_arg("-DDOCA_ALLOW_EXPERIMENTAL_API")
            .clang_args(includes.iter().map(|path| format!("-I{}", path.display())))
            .allowlist_item("(doca|DOCA)_.*")
            .prepend_enum_name(false)
            .generate_comments(false)
            .layout_tests(false)
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
            .generate()
            .map_err(|error| format!("bindgen cannot read the DOCA headers: {error}"))?;
        let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo gave no OUT_DIR")?);
        bindings.write_to_file(folder.join("bindings.rs")).map_err(|error| error.to_string())
    }

    /// What to ask pkg-config for: the packages' names, or else their files in the SDK's own
    /// folder, which is often not on its path.
    fn locate(names: &[&str]) -> Option<Vec<String>> {
        let mut quiet = pkg_config::Config::new();
        quiet.cargo_metadata(false);
        if names.iter().all(|name| quiet.probe(name).is_ok()) {
            return Some(names.iter().map(ToString::to_string).collect());
        }
        let architecture = env::var("CARGO_CFG_TARGET_ARCH").ok()?;
        [format!("lib/{architecture}-linux-gnu"), "lib64".into()].iter().find_map(|lib| {
            let file = |name| format!("{PREFIX}/{lib}/pkgconfig/{name}.pc");
            let files: Vec<_> = names.iter().map(file).collect();
            files
                .iter()
                .all(|file| Path::new(file).exists() && quiet.probe(file).is_ok())
                .then_some(files)
        })
    }
}
