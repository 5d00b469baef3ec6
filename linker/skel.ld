/* The DSP's loader takes exactly two loadable segments, R+X then R+W, each starting on a page in
 * the file and in memory. It refuses lld's default four with 0x80000406. */

PHDRS {
    text    PT_LOAD FILEHDR PHDRS FLAGS(5);
    data    PT_LOAD FLAGS(6);
    dynamic PT_DYNAMIC FLAGS(6);
}

SECTIONS {
    . = SIZEOF_HEADERS;
    .hash     : { *(.hash) } :text
    .dynsym   : { *(.dynsym) }
    .dynstr   : { *(.dynstr) }
    .rela.dyn : { *(.rela.dyn) }
    .rela.plt : { *(.rela.plt) }
    .rodata   : { *(.rodata .rodata.*) }
    .plt      : { *(.plt) }
    .text     : { *(.text .text.*) }

    . = ALIGN(4096);
    .dynamic  : { *(.dynamic) } :data :dynamic
    .got      : { *(.got) } :data
    .got.plt  : { *(.got.plt) }
    .data     : { *(.data .data.*) }
    .bss      : { *(.bss .bss.* COMMON) }

    /* Nothing unwinds on the DSP. */
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment) }
}
