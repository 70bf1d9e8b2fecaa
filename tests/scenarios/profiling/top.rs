//! `top` on a pseudo-terminal.

use std::{
    fs::File,
    io::{Read, Write},
};

use mountscope_tests::{Background, Daemon, Sandbox, eventually, mounts, wait_until};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    pty::{Winsize, openpty},
    sys::termios::tcgetattr,
};

#[test]
fn it_shows_what_happens_and_gives_the_terminal_back() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    let size = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = openpty(&size, None).unwrap();
    let settings = tcgetattr(&terminal.slave).unwrap();
    // In a session of its own, it cannot reach the terminal that the tests run in.
    let mut top = std::process::Command::new("setsid")
        .arg("--ctty")
        .arg(mountscope_tests::binary())
        .args(["top".as_ref(), "--socket".as_ref(), sandbox.socket().as_os_str()])
        .stdin(terminal.slave.try_clone().unwrap())
        .stdout(terminal.slave.try_clone().unwrap())
        .spawn()
        .unwrap();
    fcntl(&terminal.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    let mut master = File::from(terminal.master);
    let mut drawn = Vec::new();
    let mut wait_for = |word: &str| {
        wait_until(word, || {
            let _ = master.read_to_end(&mut drawn);
            String::from_utf8_lossy(&drawn).contains(word)
        })
    };
    wait_for("Findings");
    mounts::tmpfs(sandbox.path("a"));
    wait_for("tmpfs");
    master.write_all(b"q").unwrap();
    let status = eventually("top to exit", || {
        let _ = master.read_to_end(&mut drawn);
        top.try_wait().unwrap()
    });
    assert!(status.success());
    assert_eq!(tcgetattr(&master).unwrap().local_flags, settings.local_flags);
}

#[test]
fn without_a_terminal_it_points_to_profile() {
    let output = Sandbox::enter().run(&["top"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("mountscope profile"));
}

#[test]
fn as_json_it_prints_a_view_each_second_and_one_at_the_end() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    let top = Background::spawn(&sandbox, &mut sandbox.command(&["top", "--json"]));
    wait_until("the first view", || top.stdout().ends_with('\n'));
    mounts::tmpfs(sandbox.path("a"));
    let last: serde_json::Value =
        serde_json::from_str(top.interrupt().lines().last().unwrap()).unwrap();
    assert!(last["total"]["count"] == 1 && last["operations"][0]["fstype"] == "tmpfs", "{last}");
}
