//! Backing up a replica's data directory, even while it runs, and restoring a backup.

use crate::{
    ADMIN_TOKEN_FILE, InvalidInput, POLICY_FILE, Replica, Result, WITNESSED_DIRECTORY,
    disk::Dir,
    feed::{COSIGNED_FILE, MARKER_FILE, META_FILE},
    replica::SETTINGS_FILE,
    segment,
    store::{self, FEEDS_DIRECTORY, FeedDirectory},
};

/// Copies the keys, settings and segments, including those in a bucket, but not the index, into the empty
/// `destination`. `progress` receives the size of each file.
pub fn create_backup(source: &Dir, destination: &Dir, progress: impl Fn(u64)) -> Result<()> {
    copy_keys_and_feeds(source, destination, progress)?;
    destination.rename(&format_pending_settings_name(), SETTINGS_FILE)
}

/// Copies only the keys and settings, which neither a bucket nor a peer holds.
pub fn create_key_backup(source: &Dir, destination: &Dir) -> Result<()> {
    copy_keys(source, destination, &|_| {})?;
    destination.rename(&format_pending_settings_name(), SETTINGS_FILE)
}

/// Whether `directory` holds any feed. A key backup does not.
pub fn has_feeds(directory: &Dir) -> Result<bool> {
    Ok(!directory.child(FEEDS_DIRECTORY).list()?.is_empty())
}

/// Copies a backup into the empty `destination`. The replica will write a new feed, so it cannot fork its old one.
pub fn restore_backup(source: &Dir, destination: &Dir, progress: impl Fn(u64)) -> Result<()> {
    copy_keys_and_feeds(source, destination, progress)?;
    Replica::copy_settings_without_feed(source, destination)?;
    destination.remove(&format_pending_settings_name())
}

/// The temporary name of the settings file. It is renamed last, so that an interrupted copy cannot be started.
fn format_pending_settings_name() -> String {
    format!("incomplete-{SETTINGS_FILE}")
}

fn copy_keys_and_feeds(source: &Dir, destination: &Dir, progress: impl Fn(u64)) -> Result<()> {
    copy_keys(source, destination, &progress)?;
    destination.child(FEEDS_DIRECTORY).create()?;
    for FeedDirectory { feed_directory, .. } in store::list_feed_directories(source)? {
        let name = feed_directory.path().file_name().unwrap_or_default().to_string_lossy();
        let feed_copy = destination.child(FEEDS_DIRECTORY).child(&name);
        // These files state how much the segments hold, so they are read before the segments.
        let state_files = [META_FILE, MARKER_FILE, COSIGNED_FILE].map(str::to_owned).into();
        copy_files(&feed_directory, &feed_copy, state_files, &progress)?;
        let segment_files =
            segment::list_segments(&feed_directory)?.into_iter().map(segment::format_file_name).collect();
        copy_files(&feed_directory, &feed_copy, segment_files, &progress)?;
    }
    Ok(())
}

fn copy_keys(source: &Dir, destination: &Dir, progress: &dyn Fn(u64)) -> Result<()> {
    let Some(settings) = source.read(SETTINGS_FILE)? else {
        return Err(InvalidInput::NotABackup { path: source.path().into() }.into());
    };
    if !destination.list()?.is_empty() {
        return Err(InvalidInput::DirectoryNotEmpty { path: destination.path().into() }.into());
    }
    let is_backed_up = |name: &String| {
        name.ends_with(".key") || name.starts_with("tls.") || [ADMIN_TOKEN_FILE, POLICY_FILE].contains(&&**name)
    };
    copy_files(source, destination, source.list()?.into_iter().filter(is_backed_up).collect(), progress)?;
    destination.replace(&format_pending_settings_name(), &settings)?;
    let witnessed = source.child(WITNESSED_DIRECTORY);
    copy_files(&witnessed, &destination.child(WITNESSED_DIRECTORY), witnessed.list()?, progress)
}

fn copy_files(source: &Dir, destination: &Dir, names: Vec<String>, progress: &dyn Fn(u64)) -> Result<()> {
    destination.create()?;
    for name in names {
        if let Some(bytes) = source.read(&name)? {
            destination.replace(&name, &bytes)?;
            progress(bytes.len() as u64);
        }
    }
    Ok(())
}
