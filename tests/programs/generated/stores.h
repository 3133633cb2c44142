/* The operations that write with the program's own instructions. Each but the C library's is one instruction. */

/* `text(suffix, width)` gives the instruction for an operand size. %0 is the value, and %1 the address. */
#define BY_LENGTH(text, value)                                                                       \
    switch (step->length) {                                                                          \
    case 1: __asm__ volatile(text("b", "b") : "+q"(value) : "r"(at) : "memory", "cc"); break;        \
    case 2: __asm__ volatile(text("w", "w") : "+q"(value) : "r"(at) : "memory", "cc"); break;        \
    case 4: __asm__ volatile(text("l", "k") : "+q"(value) : "r"(at) : "memory", "cc"); break;        \
    default: __asm__ volatile(text("q", "q") : "+q"(value) : "r"(at) : "memory", "cc");              \
    }

/* The result is the register afterwards, which for xchg and xadd is the old value. */
#define INTEGER(name, text)           \
    OPERATION(name) {                 \
        uint64_t value = step->value; \
        BY_LENGTH(text, value)        \
        return value;                 \
    }

#define MOV(suffix, width) "mov" suffix " %" width "0, (%1)"
#define MOV_CONSTANT(suffix, width) "mov" suffix " $-3, (%1)"
#define ADD(suffix, width) "add" suffix " %" width "0, (%1)"
#define ADC(suffix, width) "stc; adc" suffix " %" width "0, (%1)"
#define AND(suffix, width) "and" suffix " %" width "0, (%1)"
#define XOR(suffix, width) "xor" suffix " %" width "0, (%1)"
#define OR_NOTHING(suffix, width) "or" suffix " $0, (%1)"
#define INC(suffix, width) "inc" suffix " (%1)"
#define NEG(suffix, width) "neg" suffix " (%1)"
#define NOT(suffix, width) "not" suffix " (%1)"
#define SHL(suffix, width) "shl" suffix " $3, (%1)"
#define ROR(suffix, width) "ror" suffix " $1, (%1)"
#define LOCK_ADD(suffix, width) "lock add" suffix " %" width "0, (%1)"
#define LOCK_SUB(suffix, width) "lock sub" suffix " %" width "0, (%1)"
#define LOCK_OR(suffix, width) "lock or" suffix " %" width "0, (%1)"
#define LOCK_DEC(suffix, width) "lock dec" suffix " (%1)"
#define XADD(suffix, width) "lock xadd" suffix " %" width "0, (%1)"
#define XCHG(suffix, width) "xchg" suffix " %" width "0, (%1)"

INTEGER(mov, MOV)
INTEGER(mov_constant, MOV_CONSTANT)
INTEGER(add, ADD)
INTEGER(adc, ADC)
INTEGER(and, AND)
INTEGER(xor, XOR)
INTEGER(or_nothing, OR_NOTHING)
INTEGER(inc, INC)
INTEGER(neg, NEG)
INTEGER(not, NOT)
INTEGER(shl, SHL)
INTEGER(ror, ROR)
INTEGER(lock_add, LOCK_ADD)
INTEGER(lock_sub, LOCK_SUB)
INTEGER(lock_or, LOCK_OR)
INTEGER(lock_dec, LOCK_DEC)
INTEGER(xadd, XADD)
INTEGER(xchg, XCHG)

#define COMPARE_AND_SWAP(type)                                                                                  \
    ({                                                                                                          \
        type found = step->value;                                                                               \
        __atomic_compare_exchange_n((type *)at, &found, step->value + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
        found;                                                                                                  \
    })

/* Replaces the step's value with the next number. The result is the old value. A failure writes that value back. */
OPERATION(cmpxchg) {
    switch (step->length) {
    case 1: return COMPARE_AND_SWAP(uint8_t);
    case 2: return COMPARE_AND_SWAP(uint16_t);
    case 4: return COMPARE_AND_SWAP(uint32_t);
    default: return COMPARE_AND_SWAP(uint64_t);
    }
}

OPERATION(cmpxchg16b) {
    uint64_t low = ((uint64_t *)at)[0], high = ((uint64_t *)at)[1];
    __asm__ volatile("lock cmpxchg16b (%2)" : "+a"(low), "+d"(high) : "r"(at), "b"(step->value), "c"(~step->value) : "memory", "cc");
    return 0;
}

/* %0 is the address, %1 points to bytes to store, and %2 is the step's value, which a masked store takes as its mask. */
#define FOR_TARGET(features, name, text, ...)                                                                          \
    __attribute__((target(features))) operation op_##name;                                                             \
    __attribute__((target(features))) OPERATION(name) {                                                                \
        __asm__ volatile(text : : "D"(at), "S"(source_of(step)), "d"(step->value) : "memory", "cc", "rax", "xmm0", "xmm1", ##__VA_ARGS__); \
        return 0;                                                                                                      \
    }
#define INSTRUCTION(name, text) FOR_TARGET("sse2", name, text)

INSTRUCTION(mov_high_byte, "movb %%dh, (%0)")
INSTRUCTION(mov_indexed, "mov $3, %%eax; movl %k2, -12(%0,%%rax,4)")
INSTRUCTION(movbe, "movbe %2, (%0)")
INSTRUCTION(movnti, "movnti %2, (%0); sfence")
INSTRUCTION(setcc, "test $1, %b2; setne (%0)")
INSTRUCTION(btc, "lock btcl $5, (%0)")
INSTRUCTION(fstp, "fildl (%1); fstpl (%0)")
INSTRUCTION(fstp_extended, "fildl (%1); fstpt (%0)")
INSTRUCTION(movss, "movups (%1), %%xmm0; movss %%xmm0, (%0)")
INSTRUCTION(movhps, "movups (%1), %%xmm0; movhps %%xmm0, (%0)")
INSTRUCTION(pextrw, "movups (%1), %%xmm0; pextrw $3, %%xmm0, (%0)")
INSTRUCTION(movups, "movups (%1), %%xmm0; movups %%xmm0, (%0)")
INSTRUCTION(vmovdqu, "vmovdqu (%1), %%ymm0; vmovdqu %%ymm0, (%0); vzeroupper")
INSTRUCTION(vextracti128, "vmovdqu (%1), %%ymm0; vextracti128 $1, %%ymm0, (%0); vzeroupper")
#define AVX512(name, text) FOR_TARGET("avx512f,avx512bw", name, "vmovdqu64 (%1), %%zmm0; kmovq %2, %%k1;" text "; vzeroupper", "k1")
AVX512(vmovdqu64, "vmovdqu64 %%zmm0, (%0)")
AVX512(masked_bytes, "vmovdqu8 %%zmm0, (%0)%{%%k1%}")
AVX512(masked_words, "vmovdqu32 %%zmm0, (%0)%{%%k1%}")
AVX512(masked_narrowing, "vpmovdw %%zmm0, (%0)%{%%k1%}")
AVX512(compress, "vpcompressd %%zmm0, (%0)%{%%k1%}")

static const int32_t ascending[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

__attribute__((target("avx512f"))) operation op_scatter;
__attribute__((target("avx512f"))) OPERATION(scatter) {
    __asm__ volatile("vmovdqu64 (%1), %%zmm0; vmovdqu64 (%3), %%zmm1; kmovw %k2, %%k1;"
                     "vpscatterdd %%zmm0, (%0,%%zmm1,4)%{%%k1%}; vzeroupper"
                     : : "r"(at), "r"(source_of(step)), "r"(step->value), "r"(ascending) : "memory", "xmm0", "xmm1", "k1");
    return 0;
}

OPERATION(maskmovdqu) {
    int8_t mask[16];
    for (int i = 0; i < 16; i++) mask[i] = -(step->value >> i & 1);
    __asm__ volatile("movups (%1), %%xmm0; movups (%2), %%xmm1; maskmovdqu %%xmm1, %%xmm0; sfence"
                     : : "D"(at), "r"(source_of(step)), "r"(mask) : "memory", "xmm0", "xmm1");
    return 0;
}

OPERATION(vpmaskmovd) {
    int32_t mask[8];
    for (int i = 0; i < 8; i++) mask[i] = -(step->value >> i & 1);
    __asm__ volatile("vmovdqu (%1), %%ymm0; vmovdqu (%2), %%ymm1; vpmaskmovd %%ymm0, %%ymm1, (%0); vzeroupper"
                     : : "r"(at), "r"(source_of(step)), "r"(mask) : "memory", "xmm0", "xmm1");
    return 0;
}

#define STRING(name, text, unit, start)                                                                   \
    OPERATION(name) {                                                                                     \
        const uint8_t *from = source_of(step) + (start);                                                  \
        long count = step->length / (unit);                                                               \
        at += (start);                                                                                    \
        __asm__ volatile(text : "+D"(at), "+S"(from), "+c"(count) : "a"(step->value) : "memory", "cc");   \
        return 0;                                                                                         \
    }

STRING(stosl, "stosl", 4, 0)
STRING(movsq, "movsq", 8, 0)
STRING(rep_stosb, "rep stosb", 1, 0)
STRING(rep_stosq, "rep stosq", 8, 0)
STRING(rep_movsb, "rep movsb", 1, 0)
STRING(rep_movsl, "rep movsl", 4, 0)
STRING(rep_movsb_backwards, "std; rep movsb; cld", 1, step->length - 1)

OPERATION(memset) { return memset(at, step->value, step->length) != at; }
OPERATION(memcpy) { return memcpy(at, source_of(step), step->length) != at; }
OPERATION(strncpy) { return strncpy((char *)at, (const char *)source_of(step), step->length) != (char *)at; }

/* Writes over the frames of calls that have returned. */
OPERATION(scribble) {
    uint8_t dead_frames[AREA_SIZE + PAGE];
    memset(dead_frames, step->value, sizeof dead_frames);
    __asm__ volatile("" : : "r"(dead_frames) : "memory");
    return 0;
}

/* Shows in the output whether any byte of the place, or near it, differs from an unwatched run's. */
OPERATION(checksum) { return hash_of(area + place_offset - MARGIN, place_length + 2 * MARGIN) >> 1; }

/* Writes nothing. Like every step it logs its bytes, which tells how a race has ended. */
OPERATION(look) { return 0; }
