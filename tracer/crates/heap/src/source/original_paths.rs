//! From the name that a source map gives a source to the path of its file.

use super::files::normalized;
use percent_encoding::percent_decode_str;
use std::path::{Path, PathBuf};

/// How far above a map the project's root is looked for.
const MAX_FOLDERS_UP: usize = 12;

/// The folder that a map is in, against which its sources are resolved.
pub struct Base<'a> {
    pub folder: &'a Path,
    /// Whether the target has this file.
    pub exists: &'a dyn Fn(&Path) -> bool,
}

/// The path from the project's root, if the name is a bundler's URL.
fn in_project(name: &str) -> Option<&str> {
    if let Some((_, path)) = name.split_once("[project]/") {
        return Some(path);
    }
    let (_, rest) = name.split_once("://").filter(|(scheme, _)| *scheme != "file")?;
    // webpack puts the package's name first, which may have a scope. Next.js adds a layer in brackets.
    let path = rest.splitn(if rest.starts_with('@') { 3 } else { 2 }, '/').last()?;
    let layered = path.strip_prefix('(').and_then(|layer| layer.split_once(")/."));
    Some(layered.map_or(path, |(_, after)| &path[path.len() - after.len() - 1..]))
}

/// Whether the name is that of a bundler's own code, which has no file.
pub fn is_bundlers_own(name: &str) -> bool {
    let is_webpacks = |path: &str| path.starts_with("webpack/") || path.starts_with("external ");
    name.contains("[turbopack]")
        || name.contains("[externals]")
        || in_project(name).is_some_and(is_webpacks)
}

impl Base<'_> {
    /// With `may_look` off, it takes the likeliest path and asks for no file.
    pub fn resolve(&self, name: &str, may_look: bool) -> PathBuf {
        let is_url = name.contains("://");
        let name = if is_url { name.split(['?', '#']).next().unwrap_or(name) } else { name };
        let project_path = in_project(name);
        let written = project_path.or(name.strip_prefix("file://")).unwrap_or(name);
        // The format asks for URLs, and some tools write plain paths.
        let decoded = percent_decode_str(written).decode_utf8_lossy();
        let folders =
            self.folder.ancestors().take(if project_path.is_some() { MAX_FOLDERS_UP } else { 1 });
        let mut candidates = folders
            .flat_map(|folder| [&*decoded, written].map(|path| normalized(&folder.join(path))));
        candidates.find(|path| may_look && (self.exists)(path)).unwrap_or_else(|| {
            let folder = project_path.and_then(|_| self.project()).unwrap_or(self.folder);
            normalized(&folder.join(&*decoded))
        })
    }

    /// An image often has the build and no sources. Next.js keeps a `package.json` in its output too.
    fn project(&self) -> Option<&Path> {
        let mut folders = self.folder.ancestors().take(MAX_FOLDERS_UP);
        folders.find(|folder| {
            !folder.ends_with(".next") && (self.exists)(&folder.join("package.json"))
        })
    }
}

#[test]
fn bundlers_urls_start_at_the_project_and_paths_at_the_map() {
    let files = [
        "/repo/shop/package.json",
        "/repo/shop/.next/package.json",
        "/repo/lib/a.ts",
        "/repo/shop/100%25.ts",
    ];
    let exists = |path: &Path| files.iter().any(|file| Path::new(file) == path);
    let base = Base { folder: Path::new("/repo/shop/.next/server"), exists: &exists };
    for (name, path) in [
        ("webpack://shop/./src/a.ts?4f2c", "/repo/shop/src/a.ts"),
        ("webpack://@acme/shop/./src/a.ts", "/repo/shop/src/a.ts"),
        ("webpack:///src/a.ts", "/repo/shop/src/a.ts"),
        ("webpack://shop/../lib/a.ts", "/repo/lib/a.ts"),
        ("webpack-internal:///(rsc)/./app/route.ts", "/repo/shop/app/route.ts"),
        ("turbopack:///[project]/lib/a.ts", "/repo/lib/a.ts"),
        ("../../two%20words.ts", "/repo/shop/two words.ts"),
        ("../../100%25.ts", "/repo/shop/100%25.ts"),
        ("file:///srv/a.ts", "/srv/a.ts"),
    ] {
        assert_eq!(base.resolve(name, true), Path::new(path), "{name}");
    }
}
