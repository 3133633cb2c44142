# The routines of check_code.rs, which defines the names in braces. They run from a copy at the start of an arena,
# so `.Larena + OFFSET` is that offset in the arena.

.pushsection .rodata.tripline_checks, "a"

.macro tripline_enter
    mov [rip + .Larena + {saved}], rax
    mov [rip + .Larena + {saved} + 8], rcx
    mov [rip + .Larena + {saved} + 16], rdx
    mov [rip + .Larena + {saved} + 48], rsi
    mov [rip + .Larena + {saved} + 56], rdi
    mov [rip + .Larena + {saved} + 64], r8
    pushfq
    pop qword ptr [rip + .Larena + {flags}]
.endm

# Loads the owner of the chunk of the address in rax into eax, and the value for that address into edx.
.macro tripline_owner
    mov rdx, rax
    shr rdx, 32
    inc edx
    shr eax, {chunk_bits}
    lea rdi, [rip + .Larena + {owners}]
    mov eax, [rdi + rax * 4]
.endm

# Jumps to `yes` if the chunk of the address in rax may have marks for that address.
.macro tripline_if_owned yes
    tripline_owner
    cmp eax, edx
    je \yes
    inc eax
    jz \yes
.endm

# Jumps to `yes` if the thread is inside a call of the allocator. An exception or a longjmp may have left the call,
# so its return address must still be on the stack. Uses rdi.
.macro tripline_if_in_allocator yes
    mov rdi, [rip + .Larena + {call}]
    neg rdi
    cmp [rip + .Larena + {saved} + 32], rdi
    ja 9f
    mov rdi, [rdi]
    cmp rdi, [rip + .Larena + {call} + 8]
    je \yes
9:
.endm

# Loads into rdx the address of the word in the cache of sizes for the block at rsi. Uses rax.
.macro tripline_size_word
    mov edx, esi
    shr edx, 4
    and edx, 0xffffff
    lea rax, [rip + .Larena + {sizes}]
    lea rdx, [rax + rdx * 8]
.endm

# Applies `operation` with the bytes of rax to the shadow of rcx bytes at esi.
.macro tripline_change_marks operation
    mov esi, esi
7:  cmp rcx, 8
    jb 8f
    \operation gs:[rsi], rax
    add rsi, 8
    sub rcx, 8
    jmp 7b
8:  jrcxz 9f
    \operation gs:[rsi + rcx - 1], al
    dec rcx
    jmp 8b
9:
.endm

.balign 64
.globl tripline_check_code
.hidden tripline_check_code
tripline_check_code:
.Larena:
    int3
.balign 8, 0xcc
    jmp .Lbefore
.balign 8, 0xcc
    jmp .Lafter
.balign 8, 0xcc
    jmp .Lcall
.balign 8, 0xcc
    jmp .Lreturn
.balign 8, 0xcc
    jmp .Lobject

.Lbefore:
    tripline_enter
    mov qword ptr [rip + .Larena + {marks}], 0
    mov rsi, [rip + .Larena + {address}]
    mov rcx, [rip + .Larena + {width}]
    test rcx, rcx
    jz .Lleave
    test byte ptr [rip + .Larena + {kind}], {bit_string}
    jz 1f
    mov rax, [rip + .Larena + {indexes}]
    sar rax, 3
    mov rdx, rcx
    neg rdx
    and rax, rdx
    add rsi, rax
    # A string instruction that runs backwards, over more than two chunks or off the shadow's end is tripline's.
1:  test byte ptr [rip + .Larena + {kind}], {repeats}
    jz 2f
    test dword ptr [rip + .Larena + {flags}], 0x400
    jnz .Lask
    cmp rcx, 1 << {chunk_bits}
    ja .Lask
    mov eax, esi
    add eax, ecx
    jc .Lask
2:  mov rax, rsi
    tripline_if_owned 3f
    lea rax, [rsi + rcx - 1]
    tripline_if_owned 3f
    jmp .Lleave
    # al gets the marks that any byte has, and dl those that all have.
3:  mov esi, esi
    xor eax, eax
    mov rdx, -1
4:  cmp rcx, 8
    jb 5f
    mov rdi, gs:[rsi]
    or rax, rdi
    and rdx, rdi
    add rsi, 8
    sub rcx, 8
    jmp 4b
5:
.irp bits, 32, 16, 8
    mov rdi, rax
    shr rdi, \bits
    or rax, rdi
    mov rdi, rdx
    shr rdi, \bits
    and rdx, rdi
.endr
6:  jrcxz 7f
    movzx edi, byte ptr gs:[rsi + rcx - 1]
    or eax, edi
    and edx, edi
    dec rcx
    jmp 6b
    # A filter decides only if it is that of every byte.
7:  xor edx, eax
    test dl, {filter}
    jz 8f
    and al, 255 - {filter}
8:  test al, {followed}
    jz 1f
    tripline_if_in_allocator 1f
    and al, 255 - {filter}
    or al, [rip + .Larena + {followed_access}]
1:  mov dl, [rip + .Larena + {kind}]
    and dl, {accesses}
    test al, dl
    jz .Lleave
    test byte ptr [rip + .Larena + {kind}], {asks}
    jnz .Lask
    movzx eax, al
    mov [rip + .Larena + {marks}], rax
    mov rsi, [rip + .Larena + {address}]
    mov rcx, [rip + .Larena + {width}]
    lea rdi, [rip + .Larena + {old}]
2:  cmp rcx, 8
    jb 3f
    mov rax, [rsi + rcx - 8]
    mov [rdi + rcx - 8], rax
    sub rcx, 8
    jmp 2b
3:  jrcxz .Lleave
    movzx eax, byte ptr [rsi + rcx - 1]
    mov [rdi + rcx - 1], al
    dec rcx
    jmp 3b

.Lleave:
    push qword ptr [rip + .Larena + {flags}]
    popfq
    mov rax, [rip + .Larena + {saved}]
    mov rcx, [rip + .Larena + {saved} + 8]
    mov rdx, [rip + .Larena + {saved} + 16]
    mov rsi, [rip + .Larena + {saved} + 48]
    mov rdi, [rip + .Larena + {saved} + 56]
    mov r8, [rip + .Larena + {saved} + 64]
    ret

.Lask:
    int3

.Lafter:
    tripline_enter
    mov rax, [rip + .Larena + {marks}]
    test eax, eax
    jz .Lleave
    cmp qword ptr [rip + .Larena + {limit}], 0
    je .Lask
    shr eax, 5
    jz 2f
    mov r8d, eax
    test byte ptr [rip + .Larena + {kind}], {allowed}
    jnz 1f
    lea rdx, [rip + .Larena + {filters}]
    call [rdx + rax * 8]
    test rax, rax
    jnz 2f
1:  lea rdx, [rip + .Larena + {dropped}]
    inc qword ptr [rdx + r8 * 8]
    jmp .Lleave
2:  test byte ptr [rip + .Larena + {marks}], {hold}
    jnz .Lask
    call .Lbegin_record
    mov rax, [rip + .Larena + {address}]
    mov [rdi], rax
.irp offset, 0, 8, 16, 24, 32, 40, 48, 56
    mov rdx, [rip + .Larena + {old} + \offset]
    mov [rdi + {record_old} + \offset], rdx
.endr
    # The window ends at the edge of the access's page, unless marked bytes lie beyond that. They may not be mapped.
    lea rsi, [rax - {margin}]
    mov rdx, rax
    and rdx, -4096
    cmp byte ptr gs:[edx - 1], 0
    jne 3f
    cmp rsi, rdx
    cmovb rsi, rdx
3:  add rax, [rip + .Larena + {width}]
    lea rcx, [rax + {margin}]
    add rax, 4095
    and rax, -4096
    cmp byte ptr gs:[eax], 0
    jne 4f
    cmp rcx, rax
    cmova rcx, rax
4:  sub rcx, rsi
    mov [rdi + 8], rsi
    mov [rdi + 16], rcx
    add rdi, {record_window}
    call .Lcopy
    mov qword ptr [rip + .Larena + {returned}], 0
    mov [rip + .Larena + {cursor}], rdi
    jmp .Lleave

# Writes a record up to the end of its stack, and leaves that end in rdi. It counts only once the cursor is moved.
.Lbegin_record:
    mov rsi, [rip + .Larena + {saved} + 32]
    cmp rsi, [rip + .Larena + {stack_low}]
    jb .Lask
    mov rcx, [rip + .Larena + {stack_top}]
    sub rcx, rsi
    jb .Lask
# The same, with the rcx bytes at rsi for the stack.
.Lbegin_record_with:
    mov rdi, [rip + .Larena + {cursor}]
    cmp rdi, [rip + .Larena + {limit}]
    jae .Lask
    mov rax, [rip + .Larena + {own_stack} - 8]
    mov [rdi], rax
    mov rax, [rip + .Larena + {returned}]
    mov [rdi + {record_returned}], rax
.irp number, 0, 1, 2, 4, 6, 7, 8
    mov rax, [rip + .Larena + {saved} + 8 * \number]
    mov [rdi + {record_registers} + 8 * \number], rax
.endr
    mov [rdi + {record_registers} + 8 * 3], rbx
    mov [rdi + {record_registers} + 8 * 5], rbp
.irp number, 9, 10, 11, 12, 13, 14, 15
    mov [rdi + {record_registers} + 8 * \number], r\number
.endr
    mov rax, [rip + .Larena + {flags}]
    mov [rdi + {record_flags}], rax
    mov [rdi + {record_stack_len}], rcx
    add rdi, {record_stack}
# Copies rcx bytes from rsi to rdi, and moves rdi to the next whole word after them.
.Lcopy:
    cld
    rep movsb
    add rdi, 7
    and rdi, -8
    ret

.Lcall:
    tripline_enter
    tripline_if_in_allocator .Lleave
    movzx r8d, byte ptr [rip + .Larena + {kind}]
    test r8b, {asks}
    jnz .Lask
    mov rax, [rip + .Larena + {address}]
    mul qword ptr [rip + .Larena + {width}]
    jo .Lask
    cmp rax, 1 << {size_bits}
    jae .Lask
    mov [rip + .Larena + {call} + 16], rax
    test r8b, {frees}
    jz 1f
    mov rsi, [rip + .Larena + {saved} + 56]
    test rsi, rsi
    jnz 2f
    test r8b, {allocates}
    jz .Lleave
1:  call .Lbegin_record
    jmp 3f
2:  tripline_size_word
    mov rax, [rdx]
    shr rax, {size_bits}
    cmp rax, rsi
    jne .Lask
    call .Lbegin_record
    mov rsi, [rip + .Larena + {saved} + 56]
    mov ecx, [rdx]
    and ecx, (1 << {size_bits}) - 1
    mov qword ptr [rdx], 0
    mov rax, 0x0101010101010101 * {followed}
    tripline_change_marks or
3:  mov [rip + .Larena + {cursor}], rdi
    mov rax, [rip + .Larena + {saved} + 32]
    mov rdx, [rax]
    neg rax
    mov [rip + .Larena + {call}], rax
    mov [rip + .Larena + {call} + 8], rdx
    mov [rip + .Larena + {call} + 24], r8
    jmp .Lleave

.Lreturn:
    tripline_enter
    mov rax, [rip + .Larena + {saved} + 32]
    mov rax, [rax]
    cmp rax, [rip + .Larena + {call} + 8]
    jne 1f
    test byte ptr [rip + .Larena + {call} + 24], {allocates}
    jz 1f
    test byte ptr [rip + .Larena + {call} + 24], {asks}
    jnz .Lask
    mov rsi, [rip + .Larena + {saved}]
    mov rcx, [rip + .Larena + {call} + 16]
    mov r8, [rip + .Larena + {cursor}]
    cmp r8, [rip + .Larena + {limit}]
    jae .Lask
    test rsi, rsi
    jz .Lask
    # Marks are taken away only in a chunk that has none for other addresses.
    lea rax, [rsi + rcx]
    xor rax, rsi
    shr rax, {chunk_bits}
    jnz .Lask
    mov rax, rsi
    tripline_owner
    mov edi, eax
    cmp eax, edx
    je 2f
    inc eax
    jnz .Lask
2:  mov rax, [rip + .Larena + {own_stack} - 8]
    mov [r8], rax
    mov [r8 + 8], rsi
    add r8, 16
    mov [rip + .Larena + {cursor}], r8
    tripline_size_word
    mov rax, rsi
    shl rax, {size_bits}
    or rax, rcx
    mov [rdx], rax
    inc edi
    jz 1f
    mov rax, 0x0101010101010101 * {followed}
    not rax
    tripline_change_marks and
1:  mov qword ptr [rip + .Larena + {call}], 0
    jmp .Lleave

.Lobject:
    tripline_enter
    mov rax, [rip + .Larena + {handled}]
    mov qword ptr [rip + .Larena + {handled}], 0
    cmp rax, [rip + .Larena + {saved} + 32]
    je .Lleave
    movzx r8d, byte ptr [rip + .Larena + {kind}]
    test r8b, {is_return}
    jz 2f
    mov rsi, [rip + .Larena + {saved}]
    test rsi, rsi
    jz 2f
    add rsi, [rip + .Larena + {place}]
    mov rcx, [rip + .Larena + {place} + 8]
    lea rax, [rsi + rcx]
    xor rax, rsi
    shr rax, {chunk_bits}
    jnz .Lask
    mov rax, rsi
    tripline_if_owned 1f
    jmp .Lask
1:  mov rax, 0x0101010101010101 * {followed}
    tripline_change_marks or
2:  mov rsi, [rip + .Larena + {saved} + 32]
    xor ecx, ecx
    test r8b, {awaits_result}
    jz 3f
    mov rax, [rsi]
    mov edx, eax
    and edx, 0xffffff
    lea rdi, [rip + .Larena + {sizes}]
    cmp rax, [rdi + rdx * 8]
    jne .Lask
    mov ecx, 8
    test r8b, {copies_stack}
    jz 3f
    call .Lbegin_record
    jmp 4f
3:  call .Lbegin_record_with
4:  test r8b, {reads_header}
    jz 5f
    mov rax, [rip + .Larena + {saved} + 56]
    test rax, rax
    jz 5f
    mov rax, [rax - 8]
    mov rdx, [rip + .Larena + {cursor}]
    mov [rdx + {record_header}], rax
5:  mov [rip + .Larena + {cursor}], rdi
    jmp .Lleave

.org .Larena + {end}, 0xcc
.popsection
