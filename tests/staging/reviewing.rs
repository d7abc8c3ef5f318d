//! What `changes diff` shows.

use crate::common::{self, Ran, SECRET, STOCKADE};
use crate::needs;
use crate::staged::{FILES, Staged, tree};
use serde_json::{Value, json};

#[test]
fn the_diff_goes_by_content() {
    let it = Staged::new(&format!("{FILES}; ln -s a link; printf '\\0a' > bin; mkfifo pipe"));
    it.stage(
        "echo new >> a; rm b; chmod 755 d/x; ln -sf b link; printf '\\0b' > bin; echo hi > c; \
         : >> d/sub/y; touch d/sub/y pipe; echo 1 > gone; rm gone",
    );
    let expected = "\
        modified a (file 644)\n\
        deleted  b (file 644)\n\
        modified bin (file 644, binary or large)\n\
        added    c (file 644)\n\
        modified d/x (file 644 -> file 755)\n\
        modified link (link)\n\
        6 changed\n\
        \n--- a/a\n+++ b/a\n@@ -1 +1,2 @@\n old\n+new\n\
        \n--- a/b\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n\
        \n--- /dev/null\n+++ b/c\n@@ -0,0 +1 @@\n+hi\n\
        \n--- a/link\n+++ b/link\n@@ -1 +1 @@\n\
        -a\n\\ No newline at end of file\n+b\n\\ No newline at end of file";
    assert_eq!(it.changes("diff", &[]).ok(), expected);
    let b = json!({"path": "b", "kind": "deleted", "before": "file 644", "after": null,
        "diff": "@@ -1 +0,0 @@\n-old\n", "conflict": false, "protected": false});
    assert_eq!((&it.diff()["b"], &it.diff()["bin"]["diff"]), (&b, &Value::Null));
}

#[test]
fn colour_is_only_for_a_terminal() {
    needs!("script");
    let it = Staged::new(FILES);
    it.stage("echo new > a");
    let on_terminal = |variable: &str| {
        let line = format!("{variable} \"$STOCKADE\" changes diff ../review");
        let mut command = it.bare("script");
        Ran::of(command.env("STOCKADE", STOCKADE).args(["-qec", &line, "/dev/null"])).stdout
    };
    assert!(on_terminal("").contains("\x1b[32m+new"));
    for plain in [on_terminal("NO_COLOR=1"), it.changes("diff", &[]).stdout] {
        assert!(plain.contains("+new") && !plain.contains('\x1b'), "{plain:?}");
    }
}

#[test]
fn names_and_contents_cannot_drive_the_terminal() {
    let it = Staged::new("true");
    it.stage(
        r#"bad=$(printf '\033]0;x\007\r\302\233\342\200\256')
        echo "$bad" > "$bad"; ln -s "$bad" link; touch "$(printf 'x\ndeleted  forged\377')""#,
    );
    for ran in [it.changes("diff", &[]), it.changes("diff", &["--json"]), it.changes("apply", &[])]
    {
        let shown = format!("{}{}", ran.ok(), ran.stderr);
        assert!(shown.contains("forged") && !shown.contains("\ndeleted"), "{shown}");
        assert!(!shown.chars().any(|c| c.is_control() && c != '\n' || c == '\u{202e}'), "{shown}");
    }
    assert_eq!(it.set_up(r#"cat "$(printf 'x\ndeleted  forged\377')"; cat link | wc -c"#), "13");
}

#[test]
fn links_are_never_followed() {
    let it = Staged::new(&format!("{FILES}; ln -s ../.ssh keys; echo old > ../.ssh/x"));
    let before = tree(&it.home.join(".ssh"));
    it.stage("ln -sf ../.ssh/id_rsa a; rm -r d keys; ln -s ../.ssh d; mkdir keys; : > keys/id_rsa");
    let shown = it.changes("diff", &[]);
    assert!(shown.ok().contains("+../.ssh/id_rsa") && !shown.stdout.contains(SECRET));
    it.apply(&[]);
    assert_eq!(it.read("a"), SECRET);
    it.stage("rm a; echo new > a; rm d");
    assert!(!it.changes("diff", &[]).ok().contains(SECRET));
    it.apply(&[]);
    assert_eq!(tree(&it.home.join(".ssh")), before);
}

#[test]
fn a_huge_sparse_file_is_listed_without_being_read() {
    let it = Staged::new("true");
    it.stage("truncate -s 1T huge");
    assert_eq!(it.diff()["huge"]["diff"], Value::Null);
}
