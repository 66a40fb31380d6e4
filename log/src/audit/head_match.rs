//! Whether a feed leads to a given head.

use counterfoil_verify::Head;

/// How the branches of one feed relate to an expected head.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HeadMatch<B> {
    /// These branches, at least one, had the expected head at its size.
    Found(Vec<B>),
    /// No branch has that many entries, so nothing can be concluded.
    TooShort,
    /// Some branch has that many entries, and none had the expected head.
    Diverged,
}

/// Finds the branches of one feed that lead to `expected`.
///
/// `branches` pairs each branch with its size. `compute_head` returns the head that a branch had at `expected.size`,
/// and is called only for branches with at least that many entries. A branch for which it returns `None` does not
/// match.
pub fn match_head<B, E>(
    expected: &Head,
    branches: impl IntoIterator<Item = (B, u64)>,
    mut compute_head: impl FnMut(&B) -> Result<Option<Head>, E>,
) -> Result<HeadMatch<B>, E> {
    let mut is_any_long_enough = false;
    let mut matching = Vec::new();
    for (branch, size) in branches {
        if size < expected.size {
            continue;
        }
        is_any_long_enough = true;
        if compute_head(&branch)? == Some(*expected) {
            matching.push(branch);
        }
    }
    Ok(match (matching.is_empty(), is_any_long_enough) {
        (false, _) => HeadMatch::Found(matching),
        (true, true) => HeadMatch::Diverged,
        (true, false) => HeadMatch::TooShort,
    })
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::Hash;

    use super::*;

    const EXPECTED: Head = Head { size: 5, root: Hash([1; 32]) };

    /// Matches branches given as their size and the byte that fills their root at the expected size.
    fn match_branches(branches: &[(u64, u8)]) -> HeadMatch<usize> {
        let sizes = branches.iter().map(|(size, _)| *size).enumerate();
        let compute_head = |index: &usize| Ok::<_, ()>(Some(Head { root: Hash([branches[*index].1; 32]), ..EXPECTED }));
        match_head(&EXPECTED, sizes, compute_head).unwrap()
    }

    #[test]
    fn only_long_enough_branches_with_the_root_match() {
        assert_eq!(match_branches(&[(4, 1), (5, 1), (9, 2), (9, 1)]), HeadMatch::Found(vec![1, 3]));
        assert_eq!(match_branches(&[(4, 1), (5, 2)]), HeadMatch::Diverged);
        assert_eq!(match_branches(&[(4, 1)]), HeadMatch::TooShort);
        assert_eq!(match_branches(&[]), HeadMatch::TooShort);
    }

    #[test]
    fn read_failure_is_not_a_divergence() {
        assert_eq!(match_head(&EXPECTED, [((), 5)], |()| Err("unreadable")), Err("unreadable"));
    }
}
