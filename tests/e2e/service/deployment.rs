//! One build of the service, running with its databases and its upstream.

use serde_json::Value;
use skillspy_tests::{
    databases::{Database, Security},
    fixture, isolate_network, node,
    server::Server,
    skillspy::stdout_of,
};
use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

const PORT: u16 = 3001;
const FX_API_KEY: &str = "fx_live_7d2e91b04c6a4f38a5e1";

/// The two usual ways to ship TypeScript.
#[derive(Clone, Copy)]
pub enum Packaging {
    /// One file with a source map, beside `node_modules`, on Node 22.
    Bundled,
    /// The sources as they are, on Node 24, which strips their types.
    Stripped,
}

pub struct Deployment {
    pub server: Server,
    /// What `db/seed.mjs` printed.
    pub seeded: Value,
    _fx: Server,
    _databases: [Database; 2],
    _folder: TempDir,
}

fn bundle(fault: &str, folder: &Path) -> PathBuf {
    let output = folder.join("main.mjs");
    let mut esbuild = Command::new(fixture("node_modules/@esbuild/linux-x64/bin/esbuild"));
    esbuild.arg(fixture("service/src/main.ts")).arg(format!("--outfile={}", output.display()));
    esbuild.args(["--bundle", "--packages=external", "--platform=node", "--format=esm"]);
    esbuild.args(["--sourcemap", "--minify-syntax"]);
    stdout_of(esbuild.arg(format!("--define:process.env.FAULT=\"{fault}\"")));
    symlink(fixture("service/node_modules"), folder.join("node_modules")).unwrap();
    output
}

impl Deployment {
    /// `src/fault.ts` lists the faults. The calling thread is left in the service's network.
    pub fn start(fault: &str, packaging: Packaging) -> Self {
        isolate_network();
        let [postgres, redis] =
            [Database::postgres, Database::redis].map(|start| start(Security::Plain));
        let folder = TempDir::new().unwrap();
        let owner = format!("postgres://postgres@127.0.0.1:{}/postgres", postgres.port);
        let mut seed = Command::new(node("24"));
        seed.arg(fixture("service/db/seed.mjs")).env("DATABASE_URL", owner);
        let seeded: Value = serde_json::from_str(&stdout_of(&mut seed)).unwrap();
        let fx = Server::start("24", "service/mocks/fx.mjs", &[("FX_API_KEY", FX_API_KEY)]);

        let mut service = Command::new("sh");
        service.current_dir(folder.path()).args(["-c", r#"exec "$@" >service.log"#, "sh"]);
        match packaging {
            Packaging::Bundled => service.arg(node("22")).arg(bundle(fault, folder.path())),
            Packaging::Stripped => {
                service.arg(node("24")).arg(fixture("service/src/main.ts")).env("FAULT", fault)
            }
        };
        service
            .env("PORT", PORT.to_string())
            .env("DATABASE_URL", seeded["url"].as_str().unwrap())
            .env("REDIS_URL", format!("redis://127.0.0.1:{}", redis.port))
            .env("FX_URL", format!("http://127.0.0.1:{}", fx.port))
            .env("FX_API_KEY", FX_API_KEY);
        let server = Server::run_on(PORT, &mut service);
        Self { server, seeded, _fx: fx, _databases: [postgres, redis], _folder: folder }
    }
}
