//! The copies of libnccl that a job started here could load. None is loaded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::snapshot::{Library, Place};

const NAME: &str = "libnccl.so.2";
/// The start of the version line, which only our library holds.
const MARK: &[u8] = b"+allhands";
/// NVIDIA's copies are larger, and too slow to read.
const MOST_SEARCHED: u64 = 64 << 20;

pub(super) fn find() -> Vec<Library> {
    let on_path: Vec<_> = paths_in("LD_LIBRARY_PATH").map(|folder| folder.join(NAME)).collect();
    let preloads = env::var("LD_PRELOAD").unwrap_or_default();
    let preloads = preloads.split([' ', ':']).filter_map(|entry| match entry {
        NAME => on_path.iter().find(|path| path.exists()).cloned(),
        _ => entry.rsplit('/').next()?.starts_with("libnccl.so").then(|| entry.into()),
    });
    let wheels = site_packages().into_iter().map(|site| site.join("nvidia/nccl/lib").join(NAME));
    let candidates = (preloads.map(|path| (Place::Preload, path)))
        .chain(wheels.map(|path| (Place::Wheel, path)))
        .chain(on_path.iter().map(|path| (Place::LibraryPath, path.clone())))
        .chain(in_loader_cache().into_iter().map(|path| (Place::System, path)));
    let mut seen = BTreeSet::new();
    let library = |(place, path): (Place, PathBuf)| {
        let file = path.canonicalize().ok().filter(|file| seen.insert(file.clone()))?;
        let (versions, is_allhands) = (versions(&file), is_allhands(&file));
        Some(Library { path: path.to_string_lossy().into_owned(), place, versions, is_allhands })
    };
    candidates.filter_map(library).collect()
}

fn paths_in(variable: &str) -> impl Iterator<Item = PathBuf> {
    let paths: Vec<_> = env::split_paths(&env::var_os(variable).unwrap_or_default()).collect();
    paths.into_iter().filter(|path| !path.as_os_str().is_empty())
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect::<BTreeSet<_>>()
        .into_iter()
}

/// Those of `PYTHONPATH` and of the first Python on `PATH`, which is too slow to ask.
fn site_packages() -> Vec<PathBuf> {
    let bin = paths_in("PATH").find(|folder| folder.join("python3").exists());
    let prefix = bin.as_deref().and_then(Path::parent).unwrap_or(Path::new("/usr"));
    let is_isolated = prefix.join("pyvenv.cfg").exists();
    let user = env::home_dir().filter(|_| !is_isolated).map(|home| home.join(".local"));
    let mut sites: Vec<_> = paths_in("PYTHONPATH").collect();
    for lib in
        user.into_iter().chain([prefix.join("local"), prefix.into()]).map(|it| it.join("lib"))
    {
        for python in names_in(&lib).filter(|name| name.starts_with("python3")) {
            sites.extend(["site-packages", "dist-packages"].map(|it| lib.join(&python).join(it)));
        }
    }
    sites
}

/// The cache ends in a table of C strings, among them each library's path.
fn in_loader_cache() -> Vec<PathBuf> {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let texts = cache.split(|&byte| byte == 0).flat_map(str::from_utf8).map(Path::new);
    texts.filter(|path| path.is_absolute() && path.ends_with(NAME)).map(PathBuf::from).collect()
}

/// From the file's own name, or else from the records of the wheels that hold it.
fn versions(file: &Path) -> Vec<String> {
    let suffix = file.file_name().and_then(|name| name.to_str()?.strip_prefix("libnccl.so.2."));
    if let Some(suffix) = suffix {
        return vec![format!("2.{suffix}")];
    }
    let site = file.ancestors().nth(4).filter(|_| file.ends_with("nvidia/nccl/lib/libnccl.so.2"));
    let version = |name: String| {
        let wheel = name.strip_prefix("nvidia_nccl_")?.strip_suffix(".dist-info")?;
        wheel.split_once('-').map(|(cuda, version)| format!("{version}+{cuda}"))
    };
    site.into_iter().flat_map(names_in).filter_map(version).collect()
}

fn is_allhands(file: &Path) -> bool {
    file.metadata().is_ok_and(|facts| facts.is_file() && facts.len() <= MOST_SEARCHED)
        && fs::read(file).is_ok_and(|bytes| memchr::memmem::find(&bytes, MARK).is_some())
}
