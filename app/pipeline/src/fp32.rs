//! The FP32 path as an executor. It holds one block at a time.

use std::{ops::Range, sync::Arc};

use heterovdiff_layout::{PassInputs, wan::Sparsity};

use crate::{
    host::{Engine, Error, Executor, Monitor, Region, Result},
    wan::{self, Model},
};

pub(crate) struct Fp32Executor(pub(super) Arc<Model>);

impl Executor for Fp32Executor {
    fn engine(&self) -> Engine {
        Engine::Cpu
    }

    fn describe(&self) -> String {
        "FP32".into()
    }

    fn run_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        self.run_sparse_blocks(blocks, pass, None, hidden, monitor)
    }

    fn run_sparse_blocks(
        &mut self,
        blocks: Range<usize>,
        pass: &PassInputs<'_>,
        sparsity: Option<Sparsity>,
        hidden: &Region,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let (engine, mut hidden) = (self.engine(), hidden.write()?);
        for block in blocks {
            monitor.check()?;
            let weights = self.0.fp32_block(block).map_err(Error::caller)?;
            match weights
                .with_sparsity(sparsity)
                .run(pass, hidden.floats_mut())
            {
                Ok(()) => monitor.block_done(block),
                Err(wan::Error::NotFinite(_)) => return Err(Error::NotFinite { engine, block }),
                Err(other) => return Err(Error::caller(other)),
            }
        }
        Ok(())
    }
}
