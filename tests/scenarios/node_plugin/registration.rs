//! How kubelet finds the plugin, and what the plugin says of itself.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use mountscope_tests::{
    Sandbox,
    csi::{Client, Message, UNIMPLEMENTED},
    eventually, wait_until,
};

use super::{DRIVER, Node, launch};

fn registry_socket(sandbox: &Sandbox) -> String {
    sandbox.path(&format!("k/plugins_registry/{DRIVER}@reg.sock"))
}

/// Does what kubelet does, and gives the endpoint that it is told. `refusal` is empty if it accepts.
fn register(socket: &str, refusal: &str) -> String {
    wait_until("the socket", || std::os::unix::net::UnixStream::connect(socket).is_ok());
    let client = Client::connect(socket);
    let info = client.call("pluginregistration.Registration/GetInfo", &Message::default()).ok();
    assert_eq!([1, 2, 4].map(|field| info.text(field)), ["CSIPlugin", DRIVER, "1.0.0"]);
    let status = Message::default().with_number(1, refusal.is_empty().into()).with(2, refusal);
    client.call("pluginregistration.Registration/NotifyRegistrationStatus", &status).ok();
    info.text(3)
}

#[test]
fn it_starts_before_kubelet_says_what_it_can_do_and_leaves_no_socket() {
    let sandbox = Sandbox::enter();
    let mut node = Node { daemon: launch(&sandbox, &[], &["--node", "n1"]), sandbox };
    let client = node.client();
    let call = |method: &str| client.call(&format!("csi.v1.{method}"), &Message::default());
    assert_eq!(call("Identity/GetPluginInfo").ok().text(1), DRIVER);
    assert!(call("Identity/GetPluginCapabilities").ok().messages(1).is_empty());
    assert_eq!(call("Identity/Probe").ok().messages(1)[0].number(1), 1);
    assert_eq!(call("Node/NodeGetInfo").ok().text(1), "n1");
    let capabilities = call("Node/NodeGetCapabilities").ok().messages(1);
    assert_eq!(
        Vec::from_iter(capabilities.iter().map(|capability| capability.messages(1)[0].number(1))),
        [2, 5]
    );
    call("Node/NodeStageVolume").fails(UNIMPLEMENTED, &[]);
    call("Controller/CreateVolume").fails(UNIMPLEMENTED, &[]);

    assert_eq!(node.daemon.feature("csi")["on"], false);
    let registry = registry_socket(&node.sandbox);
    assert_eq!(Path::new(&register(&registry, "")), node.socket());
    wait_until("status to show it", || node.daemon.feature("csi")["on"] == true);
    assert_eq!(fs::metadata(node.socket()).unwrap().mode() & 0o777, 0o600);

    let second = ["run", "--csi-driver", DRIVER, "--kubelet-root", &node.sandbox.path("k")];
    let refused =
        node.sandbox.command(&second).env("MOUNTSCOPE_SOCKET", node.sandbox.own("2")).output();
    assert!(String::from_utf8_lossy(&refused.unwrap().stderr).contains("another --csi-socket"));
    assert!(Path::new(&registry).exists() && node.socket().exists());
    assert!(node.daemon.stop().success());
    assert!(!Path::new(&registry).exists() && !node.socket().exists());
}

#[test]
fn it_offers_itself_again_whenever_kubelet_would_not_know_it() {
    let sandbox = Sandbox::enter();
    let registry = registry_socket(&sandbox);
    let socket = sandbox.own("elsewhere/csi.sock");
    let rival = sandbox.dir("k/plugins_registry") + &format!("/{DRIVER}-reg.sock");
    fs::write(&rival, "").unwrap();
    let daemon = launch(&sandbox, &[], &["--csi-socket", socket.to_str().unwrap()]);
    let renews_after = |event: &dyn Fn()| {
        // A tmpfs gives each new file a new number.
        let number = || fs::metadata(&registry).ok().map(|metadata| metadata.ino());
        let before = eventually("the socket", number);
        event();
        wait_until("a new socket", || number().is_some_and(|now| now != before));
        assert_eq!(Path::new(&register(&registry, "")), socket);
    };
    renews_after(&|| fs::remove_file(&rival).unwrap());
    renews_after(&|| fs::remove_dir_all(sandbox.path("k")).unwrap());
    renews_after(&|| {
        register(&registry, "the API server is away");
        let reason = || daemon.feature("csi")["reason"].to_string();
        wait_until("status to show it", || reason().contains("the API server is away"));
    });
}

#[test]
fn a_name_that_could_leave_the_directory_of_plugins_is_refused() {
    // If the name were accepted, the last flag would end the daemon before it made any socket.
    let output =
        Sandbox::enter().run(&["run", "--csi-driver", "../x", "--mount-ns", "/proc/version"]);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("letters, digits, dots and dashes"));
}
