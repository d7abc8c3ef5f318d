//! A map from real paths, in which a directory comes just before what is below it.

use super::paths::{is_within, parents};
use std::cmp::Ordering;
use std::path::{Path, PathBuf};

/// Real paths have one spelling, so they are compared as bytes: far quicker than by components.
#[derive(Debug, Clone)]
pub struct PathMap<T>(Vec<(PathBuf, T)>);

pub(super) fn order(a: &Path, b: &Path) -> Ordering {
    let a = a.as_os_str().as_encoded_bytes();
    let b = b.as_os_str().as_encoded_bytes();
    let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
    let differing = a.iter().zip(b).find(|(a, b)| a != b);
    differing.map_or(a.len().cmp(&b.len()), |(&a, &b)| rank(a).cmp(&rank(b)))
}

impl<T> PathMap<T> {
    fn position(&self, path: &Path) -> Result<usize, usize> {
        self.0.binary_search_by(|(key, _)| order(key, path))
    }

    pub fn get(&self, path: &Path) -> Option<&T> {
        self.position(path).ok().map(|at| &self.0[at].1)
    }

    pub fn insert(&mut self, path: PathBuf, value: T) {
        match self.position(&path) {
            Ok(at) => self.0[at].1 = value,
            Err(at) => self.0.insert(at, (path, value)),
        }
    }

    /// The entry at `path`, or else at the nearest directory above it.
    pub fn nearest(&self, path: &Path) -> Option<(&Path, &T)> {
        let mut dir = path;
        loop {
            // What comes just before a path is the entry that is wanted, or is below that entry.
            let at = self.position(dir).map_or_else(|at| at.checked_sub(1), Some)?;
            let (before, value) = &self.0[at];
            if is_within(dir, before) {
                return Some((before, value));
            }
            dir = parents(dir).skip(1).find(|above| is_within(before, above))?;
        }
    }

    /// The entries strictly below `dir`.
    pub fn below<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a T)> {
        let start = self.position(dir).map_or_else(|at| at, |at| at + 1);
        self.0[start..]
            .iter()
            .map(|(path, value)| (path, value))
            .take_while(move |(path, _)| is_within(path, dir))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&PathBuf, &T)> {
        self.0.iter().map(|(path, value)| (path, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&PathBuf, &mut T)> {
        self.0.iter_mut().map(|(path, value)| (&*path, value))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }
}

impl<T> Default for PathMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> FromIterator<(PathBuf, T)> for PathMap<T> {
    fn from_iter<I: IntoIterator<Item = (PathBuf, T)>>(entries: I) -> Self {
        let mut map = Self::default();
        for (path, value) in entries {
            map.insert(path, value);
        }
        map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_comparison_by_components() {
        let paths =
            ["/", "/a", "/a/b", "/a/b/c", "/a b", "/a-b", "/a.b/c", "/ab", "/b"].map(PathBuf::from);
        let map: PathMap<()> = paths.iter().rev().map(|path| (path.clone(), ())).collect();
        for dir in &paths {
            let below = paths.iter().filter(|path| *path != dir && path.starts_with(dir));
            assert_eq!(Vec::from_iter(map.below(dir).map(|it| it.0)), Vec::from_iter(below));
            assert_eq!(map.nearest(&dir.join("x/y")).unwrap().0, dir);
        }
        for subset in 0..1 << paths.len() {
            let is_chosen = |(at, _): &(usize, _)| subset >> at & 1 == 1;
            let map: PathMap<()> =
                paths.iter().enumerate().filter(is_chosen).map(|it| (it.1.clone(), ())).collect();
            for path in paths.iter().flat_map(|it| [it.clone(), it.join("x/y")]) {
                let nearest = path.ancestors().find(|dir| map.get(dir).is_some());
                assert_eq!(map.nearest(&path).map(|it| it.0), nearest);
            }
        }
    }
}
