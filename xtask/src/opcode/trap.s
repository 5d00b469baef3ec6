// Saves the registers in the thread's frame, has the calls that follow the `call` executed, and
// returns past them. Only r31 changes.
.text
opcode_trap:
    memw(r29+#-8) = r28
    r28 = gp
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,29,30
    memw(r28+#4*\n) = r\n
    .endr
    r0 = memw(r29+#-8)
    memw(r28+#4*28) = r0
    r0 = add(r28,#128)
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    vmem(r0++#1) = v\n
    .endr
    r1 = #-1
    .irp n, 0,1,2,3
    v0 = vand(q\n,r1)
    vmem(r0++#1) = v0
    .endr

    // The callee keeps r16 to r27.
    r16 = sa0
    r17 = lc0
    r18 = sa1
    r19 = lc1
    r20 = m0
    r21 = m1
    r22 = p3:0
    r23 = usr
    { r0 = r28; r1 = r31; r29 = add(r29,#-8) }
    call opcode_execute
    { r31 = r0; r29 = add(r29,#8) }
    sa0 = r16
    lc0 = r17
    sa1 = r18
    lc1 = r19
    m0 = r20
    m1 = r21
    p3:0 = r22
    usr = r23

    r28 = gp
    r0 = add(r28,#128+128*32)
    r1 = #-1
    .irp n, 0,1,2,3
    v0 = vmem(r0++#1)
    q\n = vand(v0,r1)
    .endr
    r0 = add(r28,#128)
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    v\n = vmem(r0++#1)
    .endr
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,28
    r\n = memw(r28+#4*\n)
    .endr
    jumpr r31
