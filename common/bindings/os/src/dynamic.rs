//! System libraries that only some users need, and that are therefore loaded at run time.

/// Declares a struct with a pointer to each of a library's functions, and `load` to fill it in. The
/// caller depends on `libloading`, and vouches for the functions' types.
#[macro_export]
macro_rules! dynamic_library {
    ($struct:ident = $file:literal; $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct $struct {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// It is never unloaded, since its threads may outlive their last user.
            _library: libloading::Library,
        }

        impl $struct {
            fn load() -> Result<Self, String> {
                // SAFETY: the library's initialisers need nothing of us. Each name is a function of it,
                // or of a library that it loads, with the type that it is given.
                let load = || unsafe {
                    let library = libloading::Library::new($file)?;
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* _library: library })
                };
                load().map_err(|error: libloading::Error| error.to_string())
            }
        }
    };
}
