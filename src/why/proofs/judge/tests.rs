use super::*;
use crate::model::{Addr, AddrRange, Frame, Stack};
use crate::why::history::Written;
use crate::why::lead::Lead;
use crate::why::rewind::Trail;
use crate::why::write::{Facts, Write};

fn lead(addr: u64) -> Lead {
    let load =
        Trail::of_bytes(AddrRange { addr: Addr::new(addr), len: 8 }, Some(vec![7; 8])).slice.loads.remove(0);
    Lead { load, place: None, owner: None, block: None, points_somewhere: false, is_metadata: false }
}

fn write(facts: Facts) -> Write {
    Write {
        old: vec![0; 8],
        new: vec![7; 8],
        facts: Some(Facts { is_understood: true, ..facts }.into()),
        ..Write::default()
    }
}

fn by_free() -> Write {
    let frames: Vec<std::sync::Arc<Frame>> =
        vec![Frame { function: Some("free".into()), ..Frame::default() }.into()];
    Write { stack: Stack { frames: frames.into(), ..Stack::default() }.into(), ..write(Facts::default()) }
}

fn written(mut earlier: Vec<Write>) -> Option<Finding> {
    earlier.pop().map(|write| Finding::Written(Written::new(write, earlier).into()))
}

fn copy() -> Facts {
    Facts { sources: vec![lead(0)], ..Facts::default() }
}

/// Each link has been read by the write of the one before it.
fn chain(standing: Standing, findings: Vec<Option<Finding>>) -> Chain {
    let link = |(index, finding): (usize, Option<Finding>)| Link {
        lead: lead(8 * index as u64),
        parent: index.checked_sub(1),
        standing,
        is_expanded: finding.is_some(),
        finding,
    };
    Chain {
        kind: Kind::Access { is_mapped: false },
        is_of_asked_bytes: false,
        links: findings.into_iter().enumerate().map(link).collect(),
    }
}

fn ruling(chain: &Chain) -> (usize, Result<Evidence, ChainEnd>) {
    let ruling = judge(chain);
    (ruling.line.len(), ruling.outcome)
}

fn of_copy(facts: Facts, source: Option<Finding>) -> Chain {
    chain(Standing::Bad, vec![written(vec![write(facts)]), source])
}

fn overrun() -> Facts {
    Facts { overrun: Some("past the end".into()), ..copy() }
}

#[test]
fn where_a_value_first_appears_is_no_culprit() {
    assert_eq!(ruling(&of_copy(copy(), written(vec![write(Facts::default())]))), (2, Err(ChainEnd::Origin)));
}

#[test]
fn a_copy_that_overruns_is_the_culprit_whatever_its_source() {
    let chain = of_copy(overrun(), written(vec![write(Facts::default())]));
    assert_eq!(ruling(&chain), (1, Ok(Evidence::Overrun("past the end".into()))));
}

#[test]
fn a_store_that_has_changed_nothing_is_no_culprit() {
    let passing = Write { old: vec![7; 8], ..write(overrun()) };
    assert_eq!(ruling(&chain(Standing::Bad, vec![written(vec![passing])])).1, Err(ChainEnd::Origin));
}

#[test]
fn a_chain_that_is_broken_or_unfinished_has_no_culprit() {
    let end = |finding| ruling(&of_copy(copy(), finding)).1;
    assert_eq!(end(None), Err(ChainEnd::Unasked));
    assert_eq!(end(Some(Finding::Unwritten)), Err(ChainEnd::Unwritten));
    assert_eq!(end(Some(Finding::Unexplained)), Err(ChainEnd::Unexplained));
    assert_eq!(end(written(vec![by_free()])), Err(ChainEnd::Origin));
}

#[test]
fn a_word_that_the_allocator_reads_may_have_been_its_writers_own() {
    let after = |facts| ruling(&chain(Standing::Record, vec![written(vec![by_free(), write(facts)])])).1;
    assert_eq!(after(Facts::default()), Err(ChainEnd::Records));
    assert_eq!(after(Facts { hits_chunk_size: true, ..Facts::default() }), Ok(Evidence::OverChunkSize));
}

#[test]
fn asked_bytes_get_their_last_write_unless_an_overrun_came_before() {
    let asked = |source| {
        let chain = of_copy(copy(), written(vec![write(source)]));
        ruling(&Chain { kind: Kind::Value, is_of_asked_bytes: true, ..chain })
    };
    assert_eq!(asked(Facts::default()), (1, Ok(Evidence::LastWrite)));
    assert_eq!(asked(overrun()), (2, Ok(Evidence::Overrun("past the end".into()))));
}
