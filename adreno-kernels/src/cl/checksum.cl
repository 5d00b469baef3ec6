// Each lane's part of the sum of word * (2 * index + 1), to prove what the GPU sees in an import.
KERNEL(LANES) checksum(DISPATCH, uint count, uint lanes, __global const uint *restrict words, __global uint *restrict parts) {
    const uint lane = GROUP * LANES + LANE;
    uint sum = 0;
    for (uint index = lane; index < count; index += lanes) sum += words[index] * (2 * index + 1);
    parts[lane] = sum;
}
