//! Kubeconfigs and tokens.

use std::{fs, process::Command};

use mountscope_tests::{
    Background, Daemon, Sandbox, binary, cluster::ApiServer, eventually, mounts, run, wait_until,
};
use serde_json::{Value, json};

use super::await_off;

#[test]
fn credentials_that_are_missing_or_broken_are_named_and_not_quoted() {
    let sandbox = Sandbox::enter();
    let file = sandbox.own("kubeconfig");
    let mut command = sandbox.command(&["run", "--kubernetes"]);
    command.env_remove("KUBECONFIG").env_remove("KUBERNETES_SERVICE_HOST");
    await_off(&Daemon::start_with(&sandbox, &mut command), "kubernetes", "KUBECONFIG is not set");

    fs::write(&file, "users: [{user: {token: CANARY}").unwrap();
    let daemon = Daemon::start_with(&sandbox, command.env("KUBECONFIG", &file));
    await_off(&daemon, "kubernetes", "not a kubeconfig");
    assert!(!daemon.log().contains("CANARY"));
    fs::write(&file, b"\xff\xfe{\0}\0\n").unwrap();
    await_off(&daemon, "kubernetes", "half a character");
    fs::copy(ApiServer::start(&sandbox).kubeconfig, file).unwrap();
    wait_until("the fixed file to be read", || daemon.feature("kubernetes")["on"] == true);
}

#[test]
fn a_kubeconfig_works_as_people_write_it_and_none_ends_the_daemon() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let good = fs::read_to_string(&api.kubeconfig).unwrap();
    let file = sandbox.own("kubeconfig");
    let start = |config: String| {
        fs::write(&file, config).unwrap();
        let mut command = sandbox.command(&["run"]);
        api.configure(&mut command).env("KUBECONFIG", format!("/missing:{}", file.display()));
        Daemon::start_with(&sandbox, &mut command)
    };
    for user in [r#""token":"CANARY-1\n","unused""#, r#""token":"old","tokenFile""#] {
        let daemon = start(good.replace(r#""tokenFile""#, user));
        wait_until(user, || daemon.feature("kubernetes")["on"] == true);
    }
    await_off(
        &start(good.replace(r#""tokenFile""#, r#""token":"a\nb","unused""#)),
        "kubernetes",
        "token",
    );
    await_off(&start(good.replace("http://", "")), "kubernetes", "must be an https://");
}

#[test]
fn in_a_pod_the_new_token_is_read_and_the_first_process_stays_in_the_container() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    // As in a pod, the token is on a mount that the host's namespace does not have.
    let account = api.kubeconfig.parent().unwrap().to_str().unwrap();
    let script = "cd \"$0\"; mount -t tmpfs account \"$0\"; cp kubeconfig \"$0\"; mv token \"$0\"; exec \"$@\"";
    let host = format!("/proc/{}/ns/mnt", nix::unistd::gettid());
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, account]).arg(binary());
    let mut daemon = Daemon::start_with(
        &sandbox,
        api.configure(command.args(["run", "--anchor", "--mount-ns", &host])),
    );
    wait_until("the watch", || daemon.feature("kubernetes")["on"] == true);
    daemon.assert_table_is_exact();

    api.accept_only("CANARY-2");
    await_off(&daemon, "kubernetes", "status 401");
    // This enters the container as `kubectl exec` does.
    let first = daemon.pid().to_string();
    run(&[
        "nsenter",
        "--mount",
        "--target",
        &first,
        "sh",
        "-c",
        "echo CANARY-2 >\"$0/token\"",
        account,
    ]);
    wait_until("the new token to be used", || daemon.feature("kubernetes")["on"] == true);

    let target = sandbox.path("last");
    mounts::tmpfs(&target);
    assert!(daemon.stop().success());
    assert_eq!(daemon.events_of("mount.added").pop().unwrap()["mount"]["target"], target);
}

/// Makes an authority, and the certificates that it signs for a server and a client. The client's has no
/// extensions, so OpenSSL before 3.2 makes it one of version 1.
const CERTIFY: &str = "
    cd \"$0\"
    request() { openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \"$@\"; }
    request -x509 -subj /CN=authority -keyout ca.key -out ca.crt
    request -x509 -subj /CN=server -keyout server.pem -out server.pem -CA ca.crt -CAkey ca.key \\
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    request -subj /CN=client -keyout client.key | openssl x509 -req -CA ca.crt -CAkey ca.key -out client.crt
    : >empty";

/// An API server behind TLS that demands a client certificate, and a kubeconfig that works with it.
struct Secured {
    api: ApiServer,
    config: Value,
    _relay: Background,
}

impl Secured {
    fn start(sandbox: &Sandbox) -> Self {
        let api = ApiServer::start(sandbox);
        let account = api.kubeconfig.parent().unwrap().to_str().unwrap();
        run(&["sh", "-ec", CERTIFY, account]);
        // socat hands out tickets for sessions that it then fails to resume.
        let no_tickets =
            "openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\nNumTickets = 0\n";
        fs::write(sandbox.own("openssl.cnf"), no_tickets).unwrap();
        let listen = "OPENSSL-LISTEN:0,bind=127.0.0.1,fork,cert=server.pem,cafile=ca.crt";
        let relay = Background::spawn(
            sandbox,
            Command::new("socat")
                .current_dir(account)
                .env("OPENSSL_CONF", sandbox.own("openssl.cnf"))
                .args(["-d", "-d", listen, &format!("TCP:{}", api.address)]),
        );
        let address = eventually("the relay to listen", || {
            Some(relay.stderr().split_once("listening on AF=2 ")?.1.split_once('\n')?.0.to_owned())
        });
        let wrapped = |name: &str| run(&["base64", "--wrap=20", &format!("{account}/{name}")]);
        let config = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {
                "server": format!("https://{address}"),
                "certificate-authority": "",
                "certificate-authority-data": wrapped("ca.crt"),
                "tls-server-name": "",
            }}],
            "users": [{"name": "a", "user": {
                "client-certificate": "",
                "client-certificate-data": wrapped("client.crt"),
                "client-key": "client.key",
                "client-key-data": "",
                "token": "CANARY-1",
                "tokenFile": "",
                "username": "",
                "password": "",
            }}],
        });
        Self { api, config, _relay: relay }
    }

    /// Starts a daemon without probes. Before our kubeconfig, it reads the empty one that kubectl writes.
    fn daemon(&self, sandbox: &Sandbox, config: &Value) -> Daemon {
        let blank = sandbox.own("blank");
        fs::write(&blank, "apiVersion: v1\nkind: Config\nclusters: null\ncurrent-context: \"\"\n")
            .unwrap();
        fs::write(&self.api.kubeconfig, config.to_string()).unwrap();
        let files = format!("{}:{}", blank.display(), self.api.kubeconfig.display());
        let mut command = sandbox.command(&["run", "--without=all"]);
        Daemon::start_with(sandbox, self.api.configure(&mut command).env("KUBECONFIG", files))
    }
}

#[test]
fn wrapped_base64_empty_fields_and_a_certificate_of_version_1_work_as_for_kubectl() {
    let sandbox = Sandbox::enter();
    let server = Secured::start(&sandbox);
    let daemon = server.daemon(&sandbox, &server.config);
    let feature = eventually("the first answer", || {
        Some(daemon.feature("kubernetes")).filter(|feature| !feature.to_string().contains("yet"))
    });
    assert_eq!(feature["on"], true, "{feature}");
}

#[test]
fn each_mistake_in_a_kubeconfig_is_named() {
    let sandbox = Sandbox::enter();
    let server = Secured::start(&sandbox);
    let plain = json!({"server": format!("http://{}", server.api.address)});
    let user = "/users/0/user";
    let cluster = "/clusters/0/cluster";
    for (changes, words) in [
        (vec![("/contexts/0/context/user", json!("nobody"))], "has no user named nobody"),
        (vec![("/users/0/user/client-key", json!("ca.key"))], "is not the key of"),
        (vec![("/users/0/user/client-key", json!(""))], "but no client-key"),
        (vec![("/users/0/user/client-key-data", json!("CANARY!"))], "client-key-data"),
        (vec![("/users/0/user/tokenFile", json!("empty"))], "the token is empty"),
        (vec![("/clusters/0/cluster/certificate-authority-data", json!("AAAA"))], "no certificate"),
        (vec![(cluster, plain), (user, json!({"token-file": "token"}))], "without credentials"),
    ] {
        let mut config = server.config.clone();
        for (field, value) in changes {
            *config.pointer_mut(field).unwrap() = value;
        }
        assert!(server.api.requests().is_empty());
        let daemon = server.daemon(&sandbox, &config);
        await_off(&daemon, "kubernetes", words);
        assert!(!daemon.log().contains("CANARY"));
    }
}
