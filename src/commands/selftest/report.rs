//! What each check found.

use std::fmt::Display;

use heterovdiff::host::Engine;
use serde::Serialize;

#[derive(Serialize)]
pub struct Checklist {
    build: &'static str,
    passed: bool,
    engines: Vec<Tested>,
    #[serde(skip)]
    only: Vec<String>,
    #[serde(skip)]
    prints: bool,
    /// Ends the names of the checks that are added.
    #[serde(skip)]
    pub suffix: Option<String>,
}

#[derive(Serialize)]
struct Tested {
    engine: Engine,
    device: String,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    /// The hardware and the instruction model disagree, which by itself harms no result.
    Differs,
}

impl Verdict {
    const fn of(holds: bool) -> Self {
        if holds { Self::Passed } else { Self::Failed }
    }
}

#[derive(Serialize)]
pub struct Outcome {
    verdict: Verdict,
    /// The measured figure, where there is one.
    value: Option<f64>,
    detail: String,
}

impl Outcome {
    pub fn new(verdict: Verdict, detail: impl Display) -> Self {
        Self {
            verdict,
            value: None,
            detail: detail.to_string(),
        }
    }

    pub fn measured(holds: bool, value: f64, detail: String) -> Self {
        Self {
            verdict: Verdict::of(holds),
            value: Some(value),
            detail,
        }
    }

    /// An error in the named `measure`, which NaN fails.
    pub fn within(measure: &str, error: f64, bound: f64) -> Self {
        Self::measured(
            error <= bound,
            error,
            format!("{measure} {error:.2e}, at most {bound}"),
        )
    }
}

impl From<&heterovdiff_device::Check> for Outcome {
    fn from(check: &heterovdiff_device::Check) -> Self {
        Self {
            verdict: Verdict::of(check.passed),
            value: check.error,
            detail: check.detail.clone(),
        }
    }
}

impl Checklist {
    pub fn new(only: Vec<String>, prints: bool) -> Self {
        Self {
            build: env!("HETEROVDIFF_BUILD_ID"),
            passed: true,
            engines: Vec::new(),
            only,
            prints,
            suffix: None,
        }
    }

    /// The checks that follow are of this engine.
    pub fn begin(&mut self, engine: Engine, device: String) {
        if self.prints {
            println!("{engine}: {device}");
        }
        self.engines.push(Tested {
            engine,
            device,
            checks: Vec::new(),
        });
    }

    pub fn cannot_open(&mut self, engine: Engine, error: &dyn Display) {
        self.begin(engine, "not opened".into());
        self.add("start-up", Outcome::new(Verdict::Failed, error));
    }

    /// Runs `check` if it is wanted. An error fails it.
    pub fn run(&mut self, name: &str, check: impl FnOnce() -> anyhow::Result<Outcome>) {
        if self.only.is_empty() || self.only.iter().any(|part| name.contains(part)) {
            let failed = |error| Outcome::new(Verdict::Failed, error);
            self.add(name, check().unwrap_or_else(failed));
        }
    }

    pub fn add(&mut self, name: &str, outcome: Outcome) {
        let name = format!("{name}{}", self.suffix.as_deref().unwrap_or_default());
        self.passed &= outcome.verdict != Verdict::Failed;
        if self.prints {
            let word = ["ok", "FAILED", "differs"][outcome.verdict as usize];
            println!("  {word:<8}{name:<44} {}", outcome.detail);
        }
        let tested = self.engines.last_mut().expect("an engine has begun");
        tested.checks.push(Check { name, outcome });
    }

    pub fn checks(&self) -> usize {
        self.engines.iter().map(|tested| tested.checks.len()).sum()
    }

    /// Each failed check by name, and the first with its cause.
    pub fn failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        for Tested { engine, checks, .. } in &self.engines {
            for Check { name, outcome } in checks {
                match (outcome.verdict, failures.is_empty()) {
                    (Verdict::Failed, true) => {
                        failures.push(format!("{engine} {name} ({})", outcome.detail))
                    }
                    (Verdict::Failed, false) => failures.push(format!("{engine} {name}")),
                    _ => {}
                }
            }
        }
        failures
    }
}
