package dsec

import (
	"context"

	dsecv1 "github.com/dsec-sandbox/dsec/api/dsec/v1"
)

// Screenshot is a PNG of a display, and its size in pixels.
type Screenshot = dsecv1.ScreenshotResponse

// Action is one use of the keyboard or the mouse, for [Sandbox.Act].
type Action = dsecv1.Action

// Pixel is a place on the screen, counted from its top left corner.
type Pixel = dsecv1.Pixel

// Screenshot returns what the display shows. Only the "vm" backend has one, and a keyboard and a mouse.
func (s *Sandbox) Screenshot(ctx context.Context) (*Screenshot, error) {
	return call(ctx, s.client, api.Screenshot, &dsecv1.ScreenshotRequest{SandboxId: s.ID})
}

// Act performs actions in order, or none if any is invalid. The same key performs them once.
func (s *Sandbox) Act(ctx context.Context, key string, actions ...*Action) error {
	_, err := call(ctx, s.client, api.Act, &dsecv1.ActRequest{SandboxId: s.ID, Key: keyOr(key), Actions: actions})
	return err
}

// Type types text as on a US keyboard.
func (s *Sandbox) Type(ctx context.Context, text string) error {
	return s.Act(ctx, "", &Action{Text: text})
}

// Press presses keys together, as in "ctrl+alt+f2".
func (s *Sandbox) Press(ctx context.Context, keys string) error {
	return s.Act(ctx, "", &Action{Keys: keys})
}

// Hover moves the mouse.
func (s *Sandbox) Hover(ctx context.Context, x, y int) error {
	return s.Act(ctx, "", &Action{MoveTo: pixel(x, y)})
}

// Click clicks "left", "middle" or "right" at a pixel.
func (s *Sandbox) Click(ctx context.Context, x, y int, button string) error {
	return s.Act(ctx, "", &Action{MoveTo: pixel(x, y), Press: button, Release: button})
}

// Drag moves the mouse from one pixel to another with its left button down.
func (s *Sandbox) Drag(ctx context.Context, x, y, toX, toY int) error {
	return s.Act(ctx, "", &Action{MoveTo: pixel(x, y), Press: "left"}, &Action{MoveTo: pixel(toX, toY), Release: "left"})
}

// Scroll turns the wheel at a pixel: downwards, or upwards if notches is negative.
func (s *Sandbox) Scroll(ctx context.Context, x, y, notches int) error {
	return s.Act(ctx, "", &Action{MoveTo: pixel(x, y), Scroll: clamp(notches)})
}

func pixel(x, y int) *Pixel { return &Pixel{X: clamp(x), Y: clamp(y)} }
