use smallvec::SmallVec;

type Words = SmallVec<[String; 4]>;

fn main() {
    for round in 0..40usize {
        let mut words: Words = (0..round % 7).map(|i| "w".repeat(i + 1)).collect();
        for i in 0..round {
            words.push(format!("word {}", i / 2));
        }
        words.insert(words.len() / 2, "middle".into());
        words.insert_many(1, (0..round % 5).map(|i| i.to_string()));
        words.extend((0..9).filter(|i| i % 2 == round % 3).map(|i| i.to_string()));
        words.dedup();
        words.remove(0);
        words.retain(|it| it.len() != 2);
        println!("{:?}", words.drain(..words.len() / 3).next());
        words.truncate(round % 11);
        words.shrink_to_fit();
        println!("{:?} {words:?}", words.clone().pop());
        let mut numbers = SmallVec::<[u64; 2]>::from_slice(&[1, 2, 3, 4, 5][..round % 6]);
        numbers.reserve_exact(round);
        numbers.extend_from_slice(&vec![7; round]);
        numbers.insert_from_slice(0, &[8, 9]);
        println!("{:?}", SmallVec::<[u64; 2]>::from_vec(numbers.into_vec()));
        let words = Words::from_vec(words.into_vec());
        words.into_iter().take(3).for_each(|it| println!("{it}"));
    }
}
