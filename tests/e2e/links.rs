//! Root never writes through a link that a user has made.

use crate::refusals::refused;
use skillspy_tests::{
    contained,
    server::Server,
    skillspy::{command, format_1, stdout_of},
};
use std::{
    fs,
    os::unix::fs::{MetadataExt, chown, lchown, symlink},
    path::Path,
    process::Command,
};

const USER: u32 = 61234;

/// Each file's name, owner and content.
fn contents(folder: &Path) -> Vec<(String, u32, String)> {
    let describe = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        (name, entry.metadata().unwrap().uid(), fs::read_to_string(entry.path()).unwrap())
    };
    fs::read_dir(folder).unwrap().flatten().map(describe).collect()
}

#[test]
fn no_command_follows_a_users_link() {
    let (folder, server) = (tempfile::tempdir().unwrap(), Server::start("24", "basic.mjs", &[]));
    let [roots, users] = ["roots", "users"].map(|name| folder.path().join(name));
    [&roots, &users].map(fs::create_dir).into_iter().for_each(Result::unwrap);
    chown(&users, Some(USER), Some(USER)).unwrap();
    fs::write(roots.join("old"), "kept").unwrap();
    for (name, target) in [("new", "../roots/new"), ("old", "../roots/old"), ("folder", "../roots")]
    {
        symlink(target, users.join(name)).unwrap();
        lchown(users.join(name), Some(USER), Some(USER)).unwrap();
    }
    // The user can put any link of root's in this folder, too.
    symlink("../roots/old", users.join("moved")).unwrap();
    fs::hard_link(roots.join("old"), users.join("hard")).unwrap();

    let (recording, pid) = (format_1(), server.pid().to_string());
    let refuses = |mut command: Command, path: &str| {
        command
            .arg(users.join(path))
            .envs([("SUDO_UID", USER.to_string()), ("SUDO_GID", USER.to_string())]);
        refused(&mut command, &["another user"]);
    };
    for path in ["new", "old", "folder/new", "moved"] {
        refuses(command(&["report", recording.to_str().unwrap(), "--force", "-o"]), path);
        refuses(command(&["demo", "--replay", "--force", "-o"]), path);
    }
    for path in ["new", "folder/old", "hard"] {
        refuses(command(&["record", "--pid", &pid, "--force", "-o"]), path);
    }
    for path in ["folder", "folder/a/b", "new"] {
        refuses(contained(r#"exec "$0" agent --command none --dir "$1""#), path);
    }
    assert_eq!(contents(&roots), [("old".into(), 0, "kept".into())]);
}

#[test]
fn roots_own_links_and_its_descriptors_are_followed() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("latest.txt");
    symlink("report.txt", &link).unwrap();
    let report = |path: &Path| stdout_of(command(&["report"]).arg(format_1()).arg("-o").arg(path));
    report(&link);
    assert!(link.is_symlink());
    assert_eq!(
        fs::read_to_string(folder.path().join("report.txt")).unwrap(),
        report(Path::new("/dev/stdout"))
    );
}
