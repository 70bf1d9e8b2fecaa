//! What runc needs to start a container, with the masked and read-only paths of `runc spec`.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::{Sandbox, run};

pub struct Bundle {
    pub name: String,
    pub directory: PathBuf,
    pub config: Value,
}

impl Bundle {
    /// The container has the host's programs and each `(source, destination)`, and runs `program`.
    pub fn new(sandbox: &Sandbox, volumes: &[(&str, &str)], program: &[&str]) -> Self {
        let name = format!("scenario-{:x}", fastrand::u64(..));
        let directory = sandbox.own(&name);
        fs::create_dir_all(directory.join("rootfs")).unwrap();
        run(&["runc", "spec", "--bundle", directory.to_str().unwrap()]);
        let usual: Value =
            serde_json::from_slice(&fs::read(directory.join("config.json")).unwrap()).unwrap();
        let programs =
            ["/usr", "/bin", "/lib", "/lib64"].into_iter().filter(|path| fs::exists(path).unwrap());
        let binds = programs
            .map(|path| (path, path, "ro"))
            .chain(volumes.iter().map(|(from, to)| (*from, *to, "rw")));
        let binds = binds.map(|(from, to, access)| {
            json!({"source": from, "destination": to, "type": "bind", "options": ["bind", "rprivate", access]})
        });
        let own = [("proc", "/proc"), ("tmpfs", "/dev")];
        let own =
            own.map(|(fstype, to)| json!({"source": fstype, "destination": to, "type": fstype}));
        let admin = ["CAP_SYS_ADMIN"];
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "process": {
                "args": program,
                "cwd": "/",
                "capabilities": {"bounding": admin, "effective": admin, "permitted": admin},
            },
            "mounts": Vec::from_iter(own.into_iter().chain(binds)),
            "linux": {
                "namespaces": [{"type": "mount"}, {"type": "pid"}],
                "cgroupsPath": format!("/{name}"),
                "maskedPaths": usual["linux"]["maskedPaths"],
                "readonlyPaths": usual["linux"]["readonlyPaths"],
            },
        });
        Self { name, directory, config }
    }

    /// Adds options to the bind on this destination.
    pub fn add_options(&mut self, destination: &str, options: &[&str]) {
        let mut mounts = self.config["mounts"].as_array_mut().unwrap().iter_mut();
        let own = mounts.find(|mount| mount["destination"] == destination).unwrap();
        own["options"].as_array_mut().unwrap().extend(options.iter().map(|option| json!(option)));
    }

    /// Gives it a user namespace, whose root is the host's user 100000.
    pub fn map_users(&mut self) {
        let ids = json!([{"containerID": 0, "hostID": 100_000, "size": 65536}]);
        let linux = &mut self.config["linux"];
        linux["namespaces"].as_array_mut().unwrap().push(json!({"type": "user"}));
        linux["uidMappings"] = ids.clone();
        linux["gidMappings"] = ids;
        run(&["chown", "100000:100000", self.directory.join("rootfs").to_str().unwrap()]);
    }

    /// `runc run`, which writes the container's pid into the file `pid` of the bundle.
    pub fn command(&self) -> Command {
        self.command_with(&[])
    }

    pub fn command_with(&self, flags: &[&str]) -> Command {
        fs::write(self.directory.join("config.json"), self.config.to_string()).unwrap();
        let mut command = Command::new("runc");
        command.arg(format!("--root={}", self.directory.join("state").display()));
        command
            .args(["run", "--pid-file=pid"])
            .args(flags)
            .arg(&self.name)
            .current_dir(&self.directory);
        command.stdin(Stdio::null());
        command
    }

    /// Runs the container to its end, and says whether it succeeded.
    pub fn run(&self) -> bool {
        self.command().output().unwrap().status.success()
    }
}
