//! Where an output really goes, and what it keeps of the one that it replaces.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{self, Path, PathBuf},
};

use rustix::io::Errno;

use crate::refuse;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Refuses `-`, which other programs take for standard output.
pub fn refuse_dash(path: &Path) -> io::Result<()> {
    if path.as_os_str() == "-" {
        return refuse("an output cannot go to standard output; name a file, or ./- for that name");
    }
    Ok(())
}

/// The absolute path with every link followed, even one to what does not exist yet.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    follow(&path::absolute(path)?, &mut 0)
}

fn follow(path: &Path, links: &mut usize) -> io::Result<PathBuf> {
    let folder = match (fs::metadata(path), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => follow(folder, links)?,
        (found, _) => return found.and_then(|_| fs::canonicalize(path)),
    };
    let Some(name) = path.file_name() else {
        // It ends in `..`.
        return Ok(folder.parent().unwrap_or(&folder).into());
    };
    match fs::read_link(folder.join(name)) {
        Err(_) => Ok(folder.join(name)),
        Ok(_) if *links == MAX_LINKS => Err(Errno::LOOP.into()),
        Ok(next) => {
            *links += 1;
            follow(&folder.join(next), links)
        }
    }
}

/// The folder that really holds `path`, which is made if need be, and the path in it.
pub(crate) fn resolve(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    refuse_dash(path)?;
    let target = real_path(path)?;
    let Some(folder) = target.parent() else {
        return refuse("that is not a name for an output");
    };
    fs::create_dir_all(folder)?;
    Ok((folder.into(), target))
}

/// As with `docker -v`. No rename can replace it.
#[cfg(target_os = "linux")]
pub(crate) fn is_mount_point(path: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

    let found = statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Android ends an older app that calls `statx`.
#[cfg(not(target_os = "linux"))]
pub(crate) fn is_mount_point(_: &Path) -> bool {
    false
}

/// Refuses a file, if there is one, that the user may not remove from a folder that they may write.
pub(crate) fn check_replaceable(file: &Path) -> io::Result<()> {
    // This removes no file, and Linux checks the right to before it notices that it is no folder.
    if rustix::fs::rmdir(file) == Err(Errno::PERM) {
        return refuse(format!(
            "{} cannot be replaced: it is another user's in a sticky folder, or immutable; name \
             another output",
            file.file_name().unwrap_or_default().display()
        ));
    }
    Ok(())
}

/// Gives `new` the owner, group and mode of `old`, as far as the user and the file system may.
pub(crate) fn inherit(new: &File, old: Option<&Metadata>) {
    let Some(old) = old else { return };
    let _ = fchown(new, Some(old.uid()), Some(old.gid()))
        .or_else(|_| fchown(new, None, Some(old.gid())));
    let bits = if old.is_dir() { 0o7777 } else { 0o777 };
    let _ = new.set_permissions(Permissions::from_mode(old.mode() & bits));
}
