//! Which side of a copy failed.

pub(crate) enum Broken {
    Reading,
    Writing,
}
