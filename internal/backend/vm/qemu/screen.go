package qemu

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"image"
	"io"
	"os"
	"path/filepath"
)

const maxScreenSide = 4096

// Screenshot returns what a full VM's display shows. One call at a time may use a machine.
func Screenshot(ctx context.Context, dir string) (screen image.Image, err error) {
	err = withMonitor(ctx, dir, func(q *monitor) error {
		screen, err = q.screenshot(dir)
		return err
	})
	return screen, err
}

func (m *monitor) screenshot(dir string) (image.Image, error) {
	if err := m.call("screendump", object{"filename": screenPath}, nil); err != nil {
		return nil, err
	}
	file, err := os.Open(filepath.Join(dir, screenFile))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readPPM(file)
}

func readPPM(file io.Reader) (image.Image, error) {
	r := bufio.NewReader(io.LimitReader(file, 3*maxScreenSide*maxScreenSide+64))
	var width, height int
	if _, err := fmt.Fscanf(r, "P6\n%d %d\n255\n", &width, &height); err != nil {
		return nil, fmt.Errorf("read QEMU's screenshot: %w", err)
	}
	if min(width, height) < 1 || max(width, height) > maxScreenSide {
		return nil, fmt.Errorf("the screen has %d by %d pixels, and the limit is %d each way", width, height, maxScreenSide)
	}
	screen, row := image.NewRGBA(image.Rect(0, 0, width, height)), make([]byte, 3*width)
	for y := range height {
		if _, err := io.ReadFull(r, row); err != nil {
			return nil, errors.New("QEMU's screenshot is cut short")
		}
		pixels := screen.Pix[y*screen.Stride:]
		for x := range width {
			copy(pixels[4*x:], row[3*x:3*x+3])
			pixels[4*x+3] = 0xff
		}
	}
	return screen, nil
}
