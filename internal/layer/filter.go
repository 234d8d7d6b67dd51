package layer

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/opencontainers/go-digest"
)

// digestFilter is a Bloom filter of 16 MiB. It never forgets a digest. With a million in it, it
// imagines about one in a million others, and its seeds are new each time, so the next collection
// gets those.
type digestFilter struct {
	seeds [4]maphash.Seed
	words []atomic.Uint64
}

const filterBits = 1 << 27

func newDigestFilter() *digestFilter {
	f := &digestFilter{words: make([]atomic.Uint64, filterBits/64)}
	for i := range f.seeds {
		f.seeds[i] = maphash.MakeSeed()
	}
	return f
}

func (f *digestFilter) add(d digest.Digest) {
	for _, seed := range f.seeds {
		bit := maphash.String(seed, string(d)) % filterBits
		f.words[bit/64].Or(1 << (bit % 64))
	}
}

func (f *digestFilter) has(d digest.Digest) bool {
	for _, seed := range f.seeds {
		if bit := maphash.String(seed, string(d)) % filterBits; f.words[bit/64].Load()&(1<<(bit%64)) == 0 {
			return false
		}
	}
	return true
}
