// Where the INT8 kernels' lanes read keys and values: in local memory, or in the panels or images of them.

#if STAGED
#define OPERAND __local const uint4 *
#else
#define OPERAND PANELS
#endif

// Which word of a block's values has its quad of keys of this number. Staging has gathered them already.
#if SPARSE && !STAGED
#define VALUE_WORD(word) quad_of(entry_of(index, block, word))
#else
#define VALUE_WORD(word) (word)
#endif

// Hides an index into local memory from the compiler. An Adreno's load adds an offset of under 4 KiB for free. A compiler
// that joins such an offset to a constant beyond that spends an instruction and a register on each address.
INLINE uint anchored(uint index) { return index ^ (uint)get_group_id(1); }
