//! Fits a program's attention to the tiled kernel.

use heterovdiff_layout::program;

use crate::attention::few;
use crate::attention::{HEAD_UNIT, Lists, Mask, PADDED, Problem};
use crate::plan::{Builder, Slot};
use crate::strided::{Combine, Strided};
use crate::tensor::View;
use crate::{Attention, Element, Mixing, Tensor};

pub(super) fn plan(builder: &mut Builder, problem: &few::Problem, mixing: Mixing) {
    let ([batches, queries, heads, channels], [_, keys, kv_heads, _]) =
        (problem.q.sizes, problem.k.sizes);
    let head_dim = channels.next_multiple_of(HEAD_UNIT);
    let attention = Attention {
        kv_heads,
        scale: problem.scale,
        causal: problem.causal,
        // Only its presence matters here.
        mask: problem.mask.map(|_| Tensor::dense(Element::F16, keys)),
        last_key_count: problem.last_key_count as u32,
        mixing,
        ..Attention::new(queries, keys, heads, head_dim, Element::F16)
    };
    let suits = |tensor: &Strided| channels == head_dim && tensor.has_plain_rows();
    if let Some(mask) = problem.mask {
        builder.check(Combine::CheckMask, mask.values);
    }

    for batch in 0..batches {
        let own = |tensor: Strided| tensor.part(0, batch..batch + 1);
        // A copy also checks that the values fit FP16.
        let operand = |builder: &mut Builder, tensor: Strided, copy: Slot| {
            let mut tensor = own(tensor);
            if !(suits(&tensor) && tensor.element == program::Element::F16) {
                let padded = padded(&tensor, head_dim, copy);
                builder.pad(tensor, channels, 0, padded);
                tensor = padded;
            }
            tensor.rows(tensor.width())
        };
        let k = operand(builder, problem.k, PADDED[1]);
        let v = operand(builder, problem.v, PADDED[2]);
        let q = operand(builder, problem.q, PADDED[0]);
        let mask = problem.mask.map(|mask| Mask {
            values: own(mask.values),
            ..mask
        });

        let output = own(problem.output);
        let copy = (!suits(&output)).then(|| padded(&output, head_dim, PADDED[3]));
        let result = copy.unwrap_or(output);
        builder.attend(&Problem {
            attention,
            channels,
            q,
            k,
            v,
            mask,
            sparse: problem.sparse.map(|lists| Lists {
                flags: own(lists.flags),
                ..lists
            }),
            output: result.rows(result.width()),
        });
        if let Some(mut copy) = copy {
            copy.sizes = output.sizes;
            builder.combine(Combine::Copy, copy, None, output);
        }
    }
}

/// Room in `slot` for one batch in FP16, with heads of `head_dim`.
fn padded(tensor: &Strided, head_dim: usize, slot: Slot) -> Strided {
    let [_, tokens, heads, _] = tensor.sizes;
    Strided::of_rows(
        View::dense(slot, Element::F16, tokens, heads * head_dim),
        heads,
    )
}
