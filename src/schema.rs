//! Keeps the JSON Schemas in `docs/schema` equal to the types. `UPDATE_SCHEMAS=1 cargo test --lib`
//! writes them anew.

use crate::{Profile, Report};
use schemars::generate::SchemaSettings;

#[test]
fn the_published_schemas_are_those_of_the_types() {
    let read = SchemaSettings::default()
        .for_deserialize()
        .into_generator()
        .into_root_schema_for::<Profile>();
    let written =
        SchemaSettings::default().for_serialize().into_generator().into_root_schema_for::<Report>();
    for (name, schema) in [("profile", read), ("report", written)] {
        let path = format!("{}/docs/schema/{name}.json", env!("CARGO_MANIFEST_DIR"));
        let generated = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == generated, "{path} is out of date");
    }
}
