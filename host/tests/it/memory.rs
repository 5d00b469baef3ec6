//! Shared regions, the arena and the import cache.

use std::{rc::Rc, sync::Arc};

use heterovdiff_host::{Arena, Error, Memfd, Region, memory::Imports};

#[test]
fn a_descriptor_maps_the_same_pages() {
    let region = Region::new(&Memfd, "test", 100).unwrap();
    assert!(region.capacity() >= 100 + Region::PADDING);
    let fd = || region.fd().unwrap().try_clone_to_owned().unwrap();
    let twin = Region::from_fd(fd(), region.kind(), 100).unwrap();
    region.write().unwrap().floats_mut()[24] = 1.5;
    assert_eq!(twin.read().unwrap().floats()[24], 1.5);
    assert!(Region::from_fd(fd(), region.kind(), region.capacity() + 1).is_err());
    assert!(rustix::fs::ftruncate(fd(), 0).is_err(), "not sealed");
}

#[test]
fn absurd_sizes_are_errors() {
    for bytes in [0, usize::MAX, usize::MAX / 2] {
        assert!(Region::new(&Memfd, "test", bytes).is_err(), "{bytes}");
    }
}

#[test]
fn an_arena_holds_the_larger_need_not_the_sum() {
    let arena = Arena::new(Arc::new(Memfd));
    let first = arena.region(0, 1000).unwrap();
    assert_eq!(arena.region(0, 10).unwrap().as_ptr(), first.as_ptr());
    arena.clone().region(0, 5000).unwrap();
    arena.region(2, 7).unwrap();
    assert_eq!(arena.bytes(), 5007);
}

#[test]
fn a_view_is_made_once_and_dropped_after_its_region() {
    let views = Rc::new(());
    let import = |_: &Region| Ok::<_, Error>(Rc::clone(&views));
    let [kept, dropped] = [(); 2].map(|()| Region::new(&Memfd, "test", 1).unwrap());
    let mut imports = Imports::default();
    for region in [&kept, &dropped, &kept.clone()] {
        imports.get_or_import(region, import).unwrap();
    }
    assert_eq!(Rc::strong_count(&views), 3);
    drop(dropped);
    imports.get_or_import(&kept, import).unwrap();
    assert_eq!(Rc::strong_count(&views), 2);
}
