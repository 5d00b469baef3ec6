// Panels that a variant reads through an image if IMAGE, and otherwise through a pointer.

#if IMAGE
#define PANELS TEXELS
#define PANEL_WORDS(panels, start, word) TEXEL(panels, (start) + (word) * WORD_STRIDE)
#else
#define PANELS __global const uint4 *restrict
#define PANEL_WORDS(panels, start, word) WORDS((panels) + (start), word)
#endif
