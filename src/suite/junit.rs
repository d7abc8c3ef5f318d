//! Results as JUnit XML, which CI systems show.

use super::cases::Tested;
use stockade_policy::text::printable;

/// XML has no way to write most control characters, nor these two.
fn text(raw: &str) -> String {
    quick_xml::escape::escape(printable(raw).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"))
        .into_owned()
}

pub fn render(results: &[Tested]) -> String {
    let counts = |cases: &[Tested]| {
        let failures = cases.iter().filter(|it| !it.passed).count();
        let seconds: f64 = cases.iter().map(|it| it.seconds).sum();
        format!(r#"tests="{}" failures="{failures}" time="{seconds:.3}""#, cases.len())
    };
    let mut xml =
        format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {}>\n", counts(results));
    for suite in results.chunk_by(|a, b| a.suite == b.suite) {
        let name = text(&suite[0].suite);
        xml += &format!("  <testsuite name=\"{name}\" {}>\n", counts(suite));
        for case in suite {
            let failure = match case.failure.as_deref().map(text) {
                Some(why) => format!("<failure message=\"{why}\">{why}</failure>"),
                None => String::new(),
            };
            let seconds = case.seconds;
            let case = text(&case.name);
            xml += &format!(
                "    <testcase classname=\"{name}\" name=\"{case}\" time=\"{seconds:.3}\">{failure}</testcase>\n"
            );
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}
