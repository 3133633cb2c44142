//! The planted bugs of objects.c in Rust.

use std::hint::black_box;

#[repr(C)]
struct Conn {
    id: i64,
    fd: i32,
    refs: i32,
    bytes: i64,
}

#[inline(never)]
fn conn_new(fd: i32) -> Box<Conn> {
    Box::new(Conn { id: 0, fd, refs: 1, bytes: 0 })
}

#[inline(never)]
fn release(conn: *mut Conn) {
    unsafe { (&raw mut (*conn).refs).write_volatile((*conn).refs - 1) }
}

#[inline(never)]
fn stray(conn: *mut Conn) {
    unsafe { (&raw mut (*conn).refs).write_volatile(99) }
}

#[inline(never)]
fn conn_close(conn: *mut Conn) {
    drop(unsafe { Box::from_raw(conn) });
    black_box(());
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let (scene, count) = (arguments[1].as_str(), arguments[2].parse::<i32>().unwrap());
    let all: Vec<*mut Conn> = (0..count).map(|fd| Box::into_raw(conn_new(black_box(fd)))).collect();
    all.iter().for_each(|&conn| if scene == "chosen" { stray(conn) } else { release(conn) });
    if scene == "release" {
        release(all[all.len() - 2]);
    }
    all.iter().for_each(|&conn| conn_close(conn));
    if scene == "after_free" {
        stray(all[all.len() - 1]);
    }
    for _ in 0..count {
        stray(Box::into_raw(black_box(Box::new([0i64; 3]))).cast());
    }
}
