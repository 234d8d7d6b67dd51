package agent

// beacon is a condition variable that works in a select. Its owner's mutex guards it.
type beacon struct{ ch chan struct{} }

// next returns a channel that the next broadcast closes.
func (b *beacon) next() <-chan struct{} {
	if b.ch == nil {
		b.ch = make(chan struct{})
	}
	return b.ch
}

func (b *beacon) broadcast() {
	if b.ch != nil {
		close(b.ch)
		b.ch = nil
	}
}

func closed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
