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
        let (failures, seconds) = (
            cases.iter().filter(|it| !it.passed).count(),
            cases.iter().map(|it| it.seconds).sum::<f64>(),
        );
        format!(r#"tests="{}" failures="{failures}" time="{seconds:.3}""#, cases.len())
    };
    let mut xml =
        format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {}>\n", counts(results));
    for suite in results.chunk_by(|a, b| a.suite == b.suite) {
        let name = text(&suite[0].suite);
        xml += &format!("  <testsuite name=\"{name}\" {}>\n", counts(suite));
        for case in suite {
            let failure = case
                .failure
                .as_deref()
                .map(text)
                .map(|it| format!("<failure message=\"{it}\">{it}</failure>"));
            let (case, seconds, failure) =
                (text(&case.name), case.seconds, failure.unwrap_or_default());
            xml += &format!(
                "    <testcase classname=\"{name}\" name=\"{case}\" time=\"{seconds:.3}\">{failure}</testcase>\n"
            );
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}
