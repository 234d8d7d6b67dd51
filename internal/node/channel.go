package node

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/dsec-sandbox/dsec/internal/agent/client"
	"github.com/dsec-sandbox/dsec/internal/agent/wire"
)

const (
	// agentTimeout is how long a live agent may take over a call that does no work.
	agentTimeout = time.Minute
	// maxBreaks is how often one call may break the channel before the agent counts as faulty.
	maxBreaks = 5
)

// call makes an idempotent call to the agent. It waits out a pause, and repeats the call when the
// channel breaks and comes back. ctx must end with the sandbox.
func (s *sandbox) call(ctx context.Context, do func(*client.Client) error) error {
	for breaks := 0; ; {
		if asleep := s.sleeping(); asleep != nil {
			select {
			case <-asleep:
			case <-ctx.Done():
				return s.judge(ctx.Err())
			}
		}
		clonings := s.clonings.Load()
		err := s.judge(do(s.instance.Agent()))
		if !errors.Is(err, client.ErrBroken) || outOfDescriptors(err) {
			return err
		}
		if s.sleeping() != nil || s.clonings.Load() != clonings {
			continue
		}
		if breaks++; breaks == maxBreaks {
			return s.lose(fmt.Errorf("its agent keeps failing: %w", err))
		}
	}
}

// judge must see the outcome of every call to the agent before anyone else does. If the sandbox was
// ended or the platform failed it meanwhile, the outcome says nothing about the command, and judge
// returns that error in its place.
func (s *sandbox) judge(err error) error {
	if cause := context.Cause(s.ctx); cause != nil {
		return cause
	}
	if failure := s.instance.Check(); failure != nil {
		return s.lose(failure)
	}
	if errors.Is(err, client.ErrBroken) {
		if lost := s.probe(); lost != nil {
			return lost
		}
	}
	return err
}

// probe finds out whether a broken channel means that the agent is gone.
func (s *sandbox) probe() error {
	s.life.Lock()
	defer s.life.Unlock()
	if cause := context.Cause(s.ctx); cause != nil || s.sleeping() != nil {
		return cause
	}
	ctx, cancel := context.WithTimeout(s.ctx, agentTimeout)
	defer cancel()
	err := s.instance.Agent().Ping(ctx)
	if err == nil || outOfDescriptors(err) {
		return nil
	}
	return s.loseLocked(fmt.Errorf("its agent is gone: %w", err))
}

// outOfDescriptors tells a passing shortage on the node from a fault of the sandbox.
func outOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// checkUser makes a create fail for a user that the image lacks, rather than each of its commands.
func (s *sandbox) checkUser(ctx context.Context) error {
	user := s.spec().GetUser()
	if user == "root" {
		return nil
	}
	_, err := s.instance.Agent().Stat(ctx, wire.Path{Name: "/", User: user})
	if failure := s.instance.Check(); failure != nil {
		return failure
	}
	return err
}

// ask makes an idempotent call to the agent on behalf of a request.
func (s *sandbox) ask(ctx context.Context, do func(context.Context, *client.Client) error) error {
	ctx, cancel := s.within(ctx)
	defer cancel()
	return s.call(ctx, func(agent *client.Client) error { return do(ctx, agent) })
}

// askAgent wakes a sandbox and asks its agent.
func (n *Node) askAgent(ctx context.Context, id string, do func(context.Context, *sandbox, *client.Client) error) (*sandbox, error) {
	s, err := n.use(ctx, id)
	if err != nil {
		return nil, err
	}
	defer s.done()
	return s, s.ask(ctx, func(ctx context.Context, agent *client.Client) error { return do(ctx, s, agent) })
}
