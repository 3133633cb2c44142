"""Run by gdb on a core file: lists variables and their parts, each with its address, size and value.

They are the locals of each frame, and the globals of the units that have the functions in $UNITS.
"""

import json
import os
import random

import gdb

WHOLE_NUMBERS = (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_CHAR, gdb.TYPE_CODE_BOOL, gdb.TYPE_CODE_ENUM)
MOST_MEMBERS = 40


def some_indexes(ty):
    first, last = ty.range()
    return sorted({first, last, random.randint(first, last)}) if first <= last else []


def elements(spec, value, is_fortran, outer=()):
    for index in some_indexes(value.type.strip_typedefs()):
        element = value[index]
        if not is_fortran:
            yield f"{spec}[{index}]", element
        elif element.type.strip_typedefs().code == gdb.TYPE_CODE_ARRAY:
            yield from elements(spec, element, True, (index, *outer))
        else:
            yield f"{spec}({','.join(map(str, (index, *outer)))})", element


def is_symbol(name):
    """Go's linker calls the bytes of some strings NAME.str, so that name does not mean the member."""
    try:
        return name.endswith(".str") and bool(gdb.execute(f"info address {name}", to_string=True))
    except gdb.error:
        return False


def members(spec, value, is_fortran):
    for field in value.type.strip_typedefs().fields()[:MOST_MEMBERS]:
        if not hasattr(field, "bitpos") or field.artificial or field.name == "_" or is_symbol(f"{spec}.{field.name}"):
            continue
        if field.is_base_class or not field.name:
            yield from members(spec, value[field], is_fortran)
        else:
            yield f"{spec}{'%' if is_fortran else '.'}{field.name}", value[field], field.bitsize > 0


def places(spec, value, is_fortran, is_bits=False):
    ty = value.type.strip_typedefs()
    # Go's func is a pointer, as its DWARF size says. gdb takes it for code, of size 1.
    if ty.code == gdb.TYPE_CODE_FUNC:
        return
    # tripline shows these as the one value inside them.
    is_wrapper = "atomic" in str(ty).lower()
    place = {"spec": spec}
    if not is_bits and not ty.dynamic and ty.sizeof > 0 and not value.is_optimized_out:
        place["size"] = ty.sizeof
        if value.address is not None:
            place["addr"] = hex(int(value.address))
    if ty.code == gdb.TYPE_CODE_ARRAY and (ty.dynamic or is_fortran and "alloc" in spec):
        place = {"spec": spec}
    if ty.code in (*WHOLE_NUMBERS, gdb.TYPE_CODE_PTR, gdb.TYPE_CODE_FLT) and ty.sizeof <= 8:
        # For a piece that the compiler has left out, gdb says "synthetic pointer" and gives 0.
        if value.is_optimized_out or "synthetic" in value.format_string():
            return
        if ty.code == gdb.TYPE_CODE_FLT:
            place["float"] = repr(float(value))
        else:
            place["whole"] = str(int(value) % 2**64)
    if "addr" in place or "whole" in place or "float" in place:
        yield place
    if ty.code == gdb.TYPE_CODE_ARRAY:
        for part in elements(spec, value, is_fortran):
            yield from places(*part, is_fortran)
    elif ty.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION) and not is_wrapper:
        for name, part, bits in members(spec, value, is_fortran):
            yield from places(name, part, is_fortran, bits)


def is_misread(value):
    """Go lists the pieces of a struct in registers without the padding, and gdb joins them as they come."""
    ty = value.type.strip_typedefs()
    is_split = gdb.selected_frame().language() == "go" and ty.code == gdb.TYPE_CODE_STRUCT and not value.address
    return is_split and sum(field.type.sizeof for field in ty.fields()) < ty.sizeof


def show(frame_number, spec, read, symbol):
    try:
        if is_misread(read()):
            return
        for place in places(spec, read(), symbol.symtab.filename.endswith(".f90")):
            print("place", json.dumps({"frame": frame_number, **place}))
    except gdb.error as error:
        print("gdb cannot read", spec, error)


def show_locals(number, frame):
    block, seen = frame.block(), set()
    while block and not block.is_static:
        for symbol in block:
            name = symbol.name
            if (symbol.is_variable or symbol.is_argument) and name.isidentifier() and name not in seen:
                seen.add(name)
                show(number, name, lambda symbol=symbol: symbol.value(frame), symbol)
        block = None if block.function else block.superblock


def show_globals(function):
    unit = gdb.decode_line(function)[1][0].symtab
    for symbol in [*unit.global_block(), *unit.static_block()]:
        is_generated = any(mark in symbol.name for mark in ("$", "{", "__def_init", "__vtab"))
        if symbol.is_variable and symbol.addr_class == gdb.SYMBOL_LOC_STATIC and not is_generated:
            is_static_of_c = unit.filename.endswith(".c") and symbol.name not in {it.name for it in unit.global_block()}
            spec = f"({symbol.name}@{os.path.basename(unit.filename)})" if is_static_of_c else symbol.name
            show(0, spec, symbol.value, symbol)


random.seed(1)
for function in os.environ["UNITS"].split():
    show_globals(function)
frame, number = gdb.newest_frame(), 0
while frame and frame.function() and number < 3:
    frame.select()
    show_locals(number, frame)
    frame, number = frame.older(), number + 1
