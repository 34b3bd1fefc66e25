from pdfnet_jax.data.pairs import Pair, hash_pairs
from pdfnet_jax.io.files import InMemoryFile


def test_hash_pairs_matches_stored_builds():
    splits = {
        "train": [Pair("a", InMemoryFile("", b"image"), InMemoryFile("", b"mask"))],
        "test": [Pair("b", InMemoryFile("", b"1"), InMemoryFile("", b"2"))],
    }
    assert hash_pairs(splits) == "bdde0c9e0289dccda6e0e73331a343d9af3bc399281cbef4d26d616cbefe1e11"
