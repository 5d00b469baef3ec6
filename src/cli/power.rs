//! The power that a phone's engines draw. `docs/evidence.md` gives the basis of each figure.

use heterovdiff::host::{Engine, plan::Rates};

use super::costs::Networks;

const NPU_JOULES_PER_OPERATION: f64 = 1e-12;
/// The GPU's energy for an operation, over the NPU's.
pub const GPU_ENERGY_RATIO: f64 = 4.0;
/// The rest of the phone, with its screen off.
pub const IDLE_WATTS: f64 = 0.65;

/// The watts that each engine adds to [`IDLE_WATTS`] at full speed.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    pub gpu: f64,
    pub npu: f64,
}

impl Draw {
    /// For the paper's clip at `rates`. An engine is taken to draw as much in the decoder.
    pub fn new(networks: Networks, rates: &Rates, gpu_energy_ratio: f64) -> Self {
        let [operations, _] = networks.operations();
        let joules = operations * NPU_JOULES_PER_OPERATION;
        Self {
            gpu: gpu_energy_ratio * joules / rates.gpu.block,
            npu: joules / rates.npu.block,
        }
    }

    pub fn of(&self, engine: Engine) -> f64 {
        match engine {
            Engine::Gpu => self.gpu,
            Engine::Npu => self.npu,
            _ => 0.0,
        }
    }

    pub fn assumption(&self) -> String {
        format!(
            "an operation takes {} pJ on the NPU and {:.0} times that on the GPU, so they draw {:.1} W and {:.1} W, and the rest of the phone {IDLE_WATTS} W",
            NPU_JOULES_PER_OPERATION * 1e12,
            GPU_ENERGY_RATIO,
            self.npu,
            self.gpu,
        )
    }
}

/// Parses `--watts`.
pub fn parse_watts(text: &str) -> Result<f64, String> {
    let watts = text.parse().ok().filter(|w| (1.0..=1000.0).contains(w));
    watts.ok_or_else(|| format!("give 1 to 1000 watts; an idle phone draws {IDLE_WATTS}"))
}
