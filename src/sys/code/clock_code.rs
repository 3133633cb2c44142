//! The machine code of the clock functions that a recorded program gets in place of the vDSO's.
//!
//! Each function first tries to answer from a table in a data page, which lies [`DATA`] bytes after the code.
//! When the table's allowance of calls is used up, the function makes the real syscall. The code therefore
//! goes on working without a tracer. Building the ELF image around the code, and filling the table, are left to
//! `replay::record::clock`.
//!
//! The data page begins with two words: the number of calls served so far, and the number that is allowed. A row
//! of four words follows for each of the first eight clock IDs: seconds, nanoseconds, the nanoseconds to add for
//! each call, and 1 if the row may be used. No register or flag keeps a trace of the allowance, which differs
//! between a recording and its replay. The functions keep a frame pointer, so that their callers can be found.

/// The distance from the start of the code to its data page.
pub const DATA: u64 = 0x1_0000 - 0x400;
/// The offsets of `clock_gettime`, `gettimeofday` and `time` in the code. At offset 0 there is a syscall
/// instruction, followed by a trap.
pub const ENTRIES: [u64; 3] = [128, 256, 384];

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .text.tripline_clock, \"ax\"",
    // With a row in rdx: counts the call and leaves the count in rax, or jumps to `slow`.
    ".macro tripline_take slow",
    "    cmp qword ptr [rdx + 24], 0",
    "    je \\slow",
    "    mov rax, [rip + .Ltripline_clock + {data}]",
    "    cmp rax, [rip + .Ltripline_clock + {data} + 8]",
    "    jae \\slow",
    "    inc rax",
    "    mov [rip + .Ltripline_clock + {data}], rax",
    ".endm",
    ".macro tripline_ask number",
    "    xor eax, eax",
    "    mov eax, \\number",
    "    syscall",
    "    pop rbp",
    "    ret",
    ".endm",
    ".balign 512",
    ".globl tripline_clock_code",
    ".hidden tripline_clock_code",
    "tripline_clock_code:",
    ".Ltripline_clock:",
    "    syscall",
    "    int3",
    ".balign 128, 0xcc", // clock_gettime
    "    push rbp",
    "    mov rbp, rsp",
    "    cmp edi, 8",
    "    jae 2f",
    "    mov edx, edi",
    "    shl edx, 5",
    "    lea rax, [rip + .Ltripline_clock + {data} + 16]",
    "    add rdx, rax",
    "    tripline_take 2f",
    "    imul rax, [rdx + 16]",
    "    add rax, [rdx + 8]",
    "    mov rdx, [rdx]",
    "    mov [rsi], rdx",
    "    mov [rsi + 8], rax",
    "    xor eax, eax",
    "    pop rbp",
    "    ret",
    "2:  tripline_ask 228",
    ".balign 128, 0xcc", // gettimeofday
    "    push rbp",
    "    mov rbp, rsp",
    "    test rsi, rsi",
    "    jnz 3f",
    "    test rdi, rdi",
    "    jz 3f",
    "    lea rdx, [rip + .Ltripline_clock + {data} + 16]",
    "    tripline_take 3f",
    "    mov rax, [rdx]",
    "    mov [rdi], rax",
    "    mov rax, [rdx + 8]",
    "    xor edx, edx",
    "    mov ecx, 1000",
    "    div rcx",
    "    mov [rdi + 8], rax",
    "    xor eax, eax",
    "    pop rbp",
    "    ret",
    "3:  tripline_ask 96",
    ".balign 128, 0xcc", // time, which reads the row of CLOCK_REALTIME_COARSE
    "    push rbp",
    "    mov rbp, rsp",
    "    lea rdx, [rip + .Ltripline_clock + {data} + 16 + 5 * 32]",
    "    tripline_take 5f",
    "    mov rax, [rdx]",
    "    test rdi, rdi",
    "    jz 4f",
    "    mov [rdi], rax",
    "4:  pop rbp",
    "    ret",
    "5:  tripline_ask 201",
    ".balign 512, 0xcc",
    ".popsection",
    data = const DATA,
);

#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    ".pushsection .text.tripline_clock, \"ax\"",
    // With the data page in x9 and a row in x10: counts the call and leaves the count in x11, or jumps to `slow`.
    ".macro tripline_take slow",
    "    ldr x11, [x10, 24]",
    "    cbz x11, \\slow",
    "    ldp x11, x12, [x9]",
    "    cmp x11, x12",
    "    b.hs \\slow",
    "    add x11, x11, 1",
    "    str x11, [x9]",
    ".endm",
    ".macro tripline_ask number",
    "    mov x11, xzr",
    "    mov x12, xzr",
    "    cmp xzr, xzr",
    "    mov x8, \\number",
    "    svc 0",
    "    ldp x29, x30, [sp], 16",
    "    ret",
    ".endm",
    ".macro tripline_begin",
    "    stp x29, x30, [sp, -16]!",
    "    mov x29, sp",
    "    adr x9, .Ltripline_clock + {data}",
    "    add x10, x9, 16",
    ".endm",
    ".balign 512",
    ".globl tripline_clock_code",
    ".hidden tripline_clock_code",
    "tripline_clock_code:",
    ".Ltripline_clock:",
    "    svc 0",
    "    brk 0",
    ".balign 128", // clock_gettime
    "    tripline_begin",
    "    cmp w0, 8",
    "    b.hs 2f",
    "    ubfiz x11, x0, 5, 3",
    "    add x10, x10, x11",
    "    tripline_take 2f",
    "    ldp x12, x13, [x10]",
    "    ldr x14, [x10, 16]",
    "    madd x13, x11, x14, x13",
    "    stp x12, x13, [x1]",
    "    mov x0, xzr",
    "    ldp x29, x30, [sp], 16",
    "    ret",
    "2:  tripline_ask 113",
    ".balign 128", // gettimeofday
    "    tripline_begin",
    "    cbnz x1, 3f",
    "    cbz x0, 3f",
    "    tripline_take 3f",
    "    ldp x12, x13, [x10]",
    "    mov x14, 1000",
    "    udiv x13, x13, x14",
    "    stp x12, x13, [x0]",
    "    mov x0, xzr",
    "    ldp x29, x30, [sp], 16",
    "    ret",
    "3:  tripline_ask 169",
    ".balign 512",
    ".popsection",
    data = const DATA,
);

unsafe extern "C" {
    static tripline_clock_code: [u8; 512];
}

/// The code, where it lies in tripline's own text.
pub fn code() -> &'static [u8; 512] {
    // SAFETY: the assembly above defines the symbol, pads its section to 512 bytes, and never changes it.
    unsafe { &tripline_clock_code }
}
