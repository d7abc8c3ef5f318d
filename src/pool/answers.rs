//! Policies that were resolved lately, each good for as long as what it rests on is unchanged.

use super::mounts::Mounts;
use crate::error::Result;
use crate::policy::{Evidence, Lack, Policy, Question, SETTLING};
use crate::sync::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MAX_ANSWERS: usize = 16;

struct Answer {
    question: Question,
    generation: u64,
    evidence: Evidence,
    policy: Arc<Policy>,
}

#[derive(Default)]
pub struct Answers {
    known: Mutex<VecDeque<Arc<Answer>>>,
    /// One that was asked just after its files had changed, and when to ask it again. A broker that
    /// writes a script and runs it at once would otherwise never have its policy remembered.
    postponed: Mutex<Option<(Question, Instant)>>,
}

impl Answers {
    /// The policy that `question` has now.
    pub fn get(&self, question: Question, mounts: &Mounts) -> Result<Arc<Policy>> {
        let generation = mounts.generation();
        let known = lock(&self.known).iter().find(|it| it.question == question).cloned();
        match known.filter(|it| it.generation == generation && it.evidence.still_holds()) {
            Some(answer) => Ok(answer.policy.clone()),
            None => self.resolve(question, generation).map(|(policy, unremembered)| {
                *lock(&self.postponed) = unremembered.map(|it| (it, Instant::now() + SETTLING));
                policy
            }),
        }
    }

    /// Gives `question` back if its answer cannot be remembered yet.
    fn resolve(
        &self,
        question: Question,
        generation: u64,
    ) -> Result<(Arc<Policy>, Option<Question>)> {
        let (policy, evidence) = Evidence::gather(|| question.answer());
        let (policy, mut known) = (Arc::new(policy?), lock(&self.known));
        known.retain(|it| it.question != question);
        let evidence = match evidence {
            _ if policy.is_staged => return Ok((policy, None)),
            Err(Lack::GivenUp) => return Ok((policy, None)),
            Err(Lack::Unsettled) => return Ok((policy, Some(question))),
            Ok(evidence) => evidence,
        };
        known.truncate(MAX_ANSWERS - 1);
        known.push_front(Answer { question, generation, evidence, policy: policy.clone() }.into());
        Ok((policy, None))
    }

    /// Asks the postponed question once more, if it is due. Returns how long until it is.
    pub fn catch_up(&self, mounts: &Mounts) -> Duration {
        let due = lock(&self.postponed).take_if(|(_, when)| *when <= Instant::now());
        due.into_iter().for_each(|(question, _)| _ = self.resolve(question, mounts.generation()));
        let when = lock(&self.postponed).as_ref().map(|(_, when)| *when);
        when.map_or(Duration::MAX, |when| when.saturating_duration_since(Instant::now()))
    }
}
