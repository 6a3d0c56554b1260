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
    use std::path::PathBuf;

    const PREFIX: &str = "/opt/mellanox/doca";
    const HEADERS: &str = "buf buf_inventory comch comch_consumer comch_producer ctx dev error log \
        mmap pe rdma types version";

    pub fn bind() -> Result<(), String> {
        extend_search_path()?;
        // Some installations have only the umbrella package.
        let packages = [&["doca-common", "doca-comch", "doca-rdma"][..], &["doca"]];
        let names = packages.into_iter().find(|names| names.iter().all(|name| exists(name))).ok_or(
            "the `doca` feature needs pkg-config and the DOCA SDK, 2.9 to 3.x, and did not find \
             them. Install libdoca-sdk-common-dev, libdoca-sdk-comch-dev and libdoca-sdk-rdma-dev, \
             or add the folder of doca-common.pc to PKG_CONFIG_PATH, or build without the feature.",
        )?;

        let mut includes = Vec::new();
        for name in names {
            let library = pkg_config::probe_library(name).map_err(|error| error.to_string())?;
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

    fn exists(name: &str) -> bool {
        pkg_config::Config::new().cargo_metadata(false).probe(name).is_ok()
    }

    /// The SDK's own folder is often not on pkg-config's path. It has to be, for a package's `Requires` to
    /// be found.
    #[allow(unsafe_code)]
    fn extend_search_path() -> Result<(), String> {
        println!("cargo::rerun-if-env-changed=DOCA_PREFIX");
        let prefix = env::var_os("DOCA_PREFIX").map_or(PREFIX.into(), PathBuf::from);
        let architecture = env::var("CARGO_CFG_TARGET_ARCH").map_err(|error| error.to_string())?;
        let ours = [format!("lib/{architecture}-linux-gnu"), "lib64".into()]
            .map(|lib| prefix.join(lib).join("pkgconfig"));
        let given = env::var_os("PKG_CONFIG_PATH");
        let path = env::join_paths(given.iter().flat_map(env::split_paths).chain(ours))
            .map_err(|error| format!("DOCA_PREFIX: {error}"))?;
        // SAFETY: a build script has one thread.
        unsafe { env::set_var("PKG_CONFIG_PATH", path) };
        Ok(())
    }
}
