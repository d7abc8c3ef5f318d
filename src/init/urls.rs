//! Finding the addresses of package hosts in settings and lock files, of any syntax. Those are full
//! of other URLs, such as home pages, so each is judged by the word before it.

use quick_xml::events::Event;

/// The URLs in `text` that follow one of `keys`, or that go on with a list which does.
pub fn after_keys(text: &str, keys: &[String]) -> Vec<String> {
    let mut found = Vec::new();
    let mut is_in_list = false;
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        let mut rest = line;
        loop {
            let start = ["https://", "http://"].iter().filter_map(|scheme| rest.find(scheme)).min();
            let before = &rest[..start.unwrap_or(rest.len())];
            // Cargo.lock names an index that is in git by its repository, which cargo does not use.
            let is_alias = before.ends_with("registry+");
            if let Some(word) = last_word(before) {
                is_in_list = keys.iter().any(|key| key.eq_ignore_ascii_case(word));
            }
            let Some(start) = start else { break };
            let length = rest[start..].find(|c: char| c.is_whitespace() || "\"',|)}<".contains(c));
            let end = length.map_or(rest.len(), |length| start + length);
            if is_in_list && !is_alias {
                found.push(rest[start..end].to_owned());
            }
            rest = &rest[end..];
        }
    }
    found
}

fn last_word(text: &str) -> Option<&str> {
    let text = text.trim_end_matches("sparse+").trim_end_matches("git+");
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    words.map(|word| word.trim_matches('-')).rfind(|word| !word.is_empty())
}

/// The texts of the `url` elements in `text` that are inside one of `elements`.
pub fn in_elements(text: &str, elements: &[String]) -> Vec<String> {
    let mut reader = quick_xml::Reader::from_str(text);
    let mut open = Vec::new();
    let mut found = Vec::new();
    loop {
        match reader.read_event() {
            Ok(Event::Start(tag)) => open.push(tag.local_name().as_ref().to_owned()),
            Ok(Event::End(_)) => drop(open.pop()),
            Ok(Event::Text(url)) if open.last().is_some_and(|it| it == "url") => {
                if elements.iter().any(|name| open.contains(name)) {
                    found.push(url.trim().to_owned());
                }
            }
            Ok(Event::Eof) | Err(_) => return found,
            Ok(_) => {}
        }
    }
}

#[test]
fn package_hosts_are_told_from_home_pages() {
    let text = "\u{feff}[global]\r\nindex-url = https://u:p@a.example.com/simple\r\nextra-index-url =\r\n\
        \thttp://b.example.com:81\r\n\thttp://c.example.com\n# index-url = https://no.example.com\n\
        homepage = \"https://no.example.com\"\n\"resolved\": \"https://d.example.com/x.tgz\",\n\
        source = \"registry+https://no.example.com/index\"\nindex = \"sparse+https://e.example.com/\"\n\
        GOPROXY=https://f.example.com,https://g.example.com,direct\n@scope:registry=https://h.example.com";
    let keys = "index-url extra-index-url resolved source index goproxy registry";
    let urls = after_keys(text, &Vec::from_iter(keys.split(' ').map(String::from)));
    let letters = String::from_iter(
        urls.iter().filter_map(|url| url.split(".example").next()?.chars().last()),
    );
    assert_eq!(letters, "abcdefgh");
    let xml = "<p><url>https://no.example.com</url><mirrors><m><url> https://a.example.com </url></m></mirrors></p>";
    assert_eq!(in_elements(xml, &["mirrors".into()]), ["https://a.example.com"]);
}
