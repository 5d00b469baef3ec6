//! Runs programs, and keeps them prepared for the next graph.

use heterovdiff_device::program::Program;
use heterovdiff_device::{Buffer, Device, Prepared, Result};

/// The most programs that are kept. A graph has several if some of its nodes run on the CPU.
const PROGRAMS: usize = 256;
/// The most scratch that they hold, besides that of the one that runs.
const SCRATCH_BYTES: usize = 128 << 20;

/// One ggml back end's use of a device.
pub struct Runner {
    device: Device,
    /// The latest to run is last.
    programs: Vec<Prepared>,
    constants: Option<Buffer>,
    runs: u64,
    preparations: u64,
}

impl Runner {
    pub const fn new(device: Device) -> Self {
        Self {
            device,
            programs: Vec::new(),
            constants: None,
            runs: 0,
            preparations: 0,
        }
    }

    /// Runs `program` with `constants` in slot 0, and `buffers` in the slots after it.
    pub fn run(
        &mut self,
        program: Program<'_>,
        constants: &[u8],
        buffers: &[Buffer],
        lengths: &[usize],
    ) -> Result<()> {
        let constants = self.store(constants)?;
        let slots: Vec<&Buffer> = [&constants].into_iter().chain(buffers).collect();
        self.runs += 1;
        self.prepared(program)?.run(&slots, lengths)
    }

    /// What it has done, for the log.
    pub fn summary(&self) -> Option<String> {
        (self.runs > 0).then(|| format!("{} runs of {} programs", self.runs, self.preparations))
    }

    fn store(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let roomy = self
            .constants
            .take()
            .filter(|old| old.bytes() >= bytes.len());
        let buffer =
            roomy.map_or_else(|| self.device.allocate(bytes.len().next_power_of_two()), Ok)?;
        buffer.write()?[..bytes.len()].copy_from_slice(bytes);
        Ok(self.constants.insert(buffer).clone())
    }

    fn prepared(&mut self, program: Program<'_>) -> Result<&mut Prepared> {
        let is_same = |one: &Prepared| one.program().as_bytes() == program.as_bytes();
        let prepared = match self.programs.iter().rposition(is_same) {
            Some(at) => self.programs.remove(at),
            None => {
                self.drop_oldest();
                self.preparations += 1;
                self.device.prepare(program)?
            }
        };
        Ok(self.programs.push_mut(prepared))
    }

    fn drop_oldest(&mut self) {
        let scratch = |all: &[Prepared]| all.iter().map(Prepared::scratch_bytes).sum::<usize>();
        while self.programs.len() >= PROGRAMS || scratch(&self.programs) > SCRATCH_BYTES {
            self.programs.remove(0);
        }
    }
}
