//! Locates the `counterfoil` binary under test.

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

const BUILD_ADVICE: &str = "run `cargo build` in the profile of the tests, or set COUNTERFOIL_BINARY";

/// The binary that `COUNTERFOIL_BINARY` names, or else the one in the target directory of the running test.
///
/// Cargo does not build another package's binary for a test, so this panics if that binary is missing or stale.
pub static BINARY_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(path) = env::var_os("COUNTERFOIL_BINARY") {
        return fs::canonicalize(&path).unwrap_or_else(|error| panic!("COUNTERFOIL_BINARY={path:?}: {error}"));
    }
    let test_path = env::current_exe().expect("the path of the test executable");
    let mut candidates = test_path.ancestors().map(|directory| directory.join("counterfoil"));
    let Some(binary_path) = candidates.find(|path| path.is_file()) else {
        panic!("no directory above {} holds the counterfoil binary; {BUILD_ADVICE}", test_path.display());
    };
    if let Some(source_path) = find_newer_source(&binary_path) {
        panic!("{} is older than {}; {BUILD_ADVICE}", binary_path.display(), source_path.display());
    }
    binary_path
});

/// Returns a source file that was modified after `binary_path` was built, according to Cargo's dep-info file.
fn find_newer_source(binary_path: &Path) -> Option<PathBuf> {
    let get_modified_time = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    let build_time = get_modified_time(binary_path);
    let dep_info = fs::read_to_string(binary_path.with_extension("d")).ok()?;
    let (_, source_paths) = dep_info.split_once(": ")?;
    source_paths.split_whitespace().map(PathBuf::from).find(|path| get_modified_time(path) > build_time)
}
