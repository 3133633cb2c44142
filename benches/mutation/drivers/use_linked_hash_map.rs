use linked_hash_map::LinkedHashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};

type Cache = LinkedHashMap<String, Vec<u8>, BuildHasherDefault<DefaultHasher>>;

fn main() {
    for round in 0..24usize {
        let mut cache = Cache::default();
        println!("{:?} {:?} {:?}", cache.pop_front(), cache.pop_back(), cache.iter().next());
        for i in 0..round * 5 {
            let key = |n: usize| format!("key {}", n * 7 % 31);
            cache.insert(key(i), vec![1; i]);
            cache.get_refresh(&key(i / 2));
            if i % 5 == 0 {
                cache.remove(&key(i / 3));
            }
            if cache.len() > 12 {
                cache.pop_front();
            }
        }
        println!("{:?} {:?} {:?}", cache.front(), cache.back(), cache.iter().rev().last());
        match round % 4 {
            0 => cache.clear(),
            1 => cache.drain().take(3).for_each(|it| println!("{it:?}")),
            2 => cache.shrink_to_fit(),
            _ => std::mem::take(&mut cache).into_iter().take(round).for_each(|it| println!("{it:?}")),
        }
        if round % 3 == 1 {
            cache.insert("last".into(), vec![2; round]);
        }
        cache.iter_mut().for_each(|(_, value)| value.push(3));
    }
}
