package stream

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"sync"
	"syscall"
)

// filePiece is the most that one read of a file puts into the link.
const filePiece = 256 << 10

var copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// copyThroughBuffer is io.Copy without ReadFrom and WriteTo.
func copyThroughBuffer(w io.Writer, r io.Reader) (int64, error) {
	buffer := copyBuffers.Get().(*[32 << 10]byte)
	defer copyBuffers.Put(buffer)
	return io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{r}, buffer[:])
}

// ReadFrom implements io.ReaderFrom. It reads into the link's memory only from a
// regular file: any other source may block, and would hold up other writers meanwhile.
func (c *Conn) ReadFrom(r io.Reader) (total int64, _ error) {
	left := regularFileSize(r)
	for left > 0 {
		n, errRead, errSend := c.send.fillFrom(r, int(min(left, filePiece)))
		total, left = total+int64(n), left-int64(n)
		switch {
		case errors.Is(errRead, io.EOF):
			return total, c.OpError("readfrom", errSend)
		case errRead != nil:
			return total, errRead
		case n == 0 && errors.Is(errSend, syscall.EPIPE):
			left = 0 // Write knows how to treat a peer that has closed
		case errSend != nil:
			return total, c.OpError("readfrom", errSend)
		}
	}
	rest, err := copyThroughBuffer(c, r) // the file may have grown
	return total + rest, err
}

// regularFileSize returns how much r yields at most, if it is a regular file or
// the start of one. Otherwise it returns 0.
func regularFileSize(r io.Reader) int64 {
	if limited, ok := r.(*io.LimitedReader); ok {
		return min(limited.N, regularFileSize(limited.R))
	}
	// io.Copy wraps an *os.File in a type of package os, which keeps these methods.
	file, ok := r.(interface {
		syscall.Conn
		Stat() (fs.FileInfo, error)
	})
	if !ok {
		return 0
	}
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		return info.Size()
	}
	return 0
}

// fillFrom sends the result of one read of up to want bytes.
func (s *Sender) fillFrom(r io.Reader, want int) (n int, errRead, errSend error) {
	ctx := context.Background()
	if err := s.conn.flushRaw(); err != nil {
		return 0, nil, err
	}
	if err := s.Lock(ctx); err != nil {
		return 0, nil, err
	}
	defer s.Unlock()
	room, err := s.Reserve(ctx, want)
	if err != nil {
		return 0, nil, err
	}
	n, errRead = r.Read(room)
	return n, errRead, s.Commit(n, false)
}

// WriteTo implements io.WriterTo. It lends the link's memory only to the kernel,
// since any other writer might look at the bytes twice while a faulty peer changes them.
func (c *Conn) WriteTo(w io.Writer) (total int64, _ error) {
	switch w.(type) {
	case *os.File, *net.TCPConn, *net.UnixConn:
	default:
		return copyThroughBuffer(w, c)
	}
	for {
		data, loan, err := c.recv.borrow()
		if errors.Is(err, io.EOF) {
			return total, nil
		} else if err != nil {
			return total, c.OpError("read", err)
		}
		n, err := w.Write(data) // holds no lock, so that Close does not wait for w
		if c.recv.Reclaim(loan); c.recv.InPlace() {
			c.recv.Release(n)
		}
		c.recv.EndLoan()
		if total += int64(n); err != nil {
			return total, err
		}
	}
}

// borrow waits for the stream's next bytes, and lends them.
func (r *Receiver) borrow() ([]byte, Loan, error) {
	ctx := context.Background()
	if err := r.Lock(ctx); err != nil {
		return nil, 0, err
	}
	defer r.Unlock()
	data, err := r.Peek(ctx)
	if err != nil {
		return nil, 0, err
	}
	return data, r.Lend(true), nil
}
