"""Where else a rough life is led: on storage that dates each move, and below another run."""

from os import utime  # the real one: no kill falls between a move and its date

import ckptctl
from ckptctl.changes import authors
from ckptctl.storage.local import LocalStorage
from tests.lifetime.rough import RoughLife


class Surroundings:
    """`dated`: a move gives a file a new time, as on a store. `nested`: there is a run above."""

    def __init__(self, format, home, rng, monkeypatch, careful=True, dated=False, nested=False):
        self.rng = rng
        self.host = RoughLife(format, home, rng, careful) if nested else None
        self.life = RoughLife(format, home, rng, careful, self.host)
        if self.host:
            self.host.trainer.attempt = 500  # so that no two files have the same bytes
        move, author, tick = LocalStorage.move, authors.current, self.life.tick

        def dated_move(storage, root, source, target):
            move(storage, root, source, target)
            utime(target, (now := tick(), now))

        # Records are compared with file times, so both must be by one clock.
        monkeypatch.setattr(authors, "current", lambda *a: author(*a)._replace(time=tick()))
        if dated:
            monkeypatch.setattr(LocalStorage, "move", dated_move)

    def do(self, life, move, *args, **options):
        """One run's move leaves the other's files alone, and the truth told of both."""
        others = [other for other in life.lives if other is not life]
        before = [(o.truth().files, o.anywhere(), o.pointers()) for o in others]
        print("ABOVE" if life is self.host else "RUN")
        life.tick()
        outcome = move(*args, **options)
        assert before == [(o.truth().files, o.anywhere(), o.pointers()) for o in others]
        for one in life.lives:
            one.check()
        return outcome

    def begin(self):
        for life in self.life.lives:
            life.tick()
            life.train(4)

    def catch_up(self):
        """The run above gets the names that the one below has."""
        while self.host.truth().latest < self.life.truth().latest:
            self.host.train(1)

    def verify(self, life):
        print("  verify ran")
        ckptctl.verify(life.root, **life.settings | {"db": life.home / "theirs.db"})

    def above(self):
        host, rng = self.host, self.rng
        self.do(host, self.catch_up)
        moves = [host.pin, host.unpin, host.rot, host.roll_back, host.change_mind]
        moves += [host.second_thoughts, host.undo, lambda: self.verify(host)]
        moves += [lambda: host.prune(rng.random() < 0.5, host.some_kill())]
        self.do(host, rng.choice(moves))
        assert host.way_out() is not None

    def go_back(self, life):
        """Returns the step that it left, if the repair was made."""
        truth = life.truth()
        step = self.rng.choice(truth.resumable[-4:-2] or truth.resumable[:1])
        return truth.latest if self.do(life, life.repair, step) == "done" else None

    def late_undo(self):
        """The trash comes back after the job has left its branch."""
        life = self.life
        self.do(life, life.train, 2)
        keep, known = tuple(life.truth().resumable[:-2]), life.changes()
        self.do(life, life.prune, trash=True, keep_last=1, keep_step=keep)
        trashed = life.changes()[len(known) :]
        self.go_back(life)
        moves = [lambda: life.train(1), lambda: life.undo(life.some_kill(), id=[*trashed, "1"][0])]
        for move in self.rng.sample(moves, 2):
            self.do(life, move)
        life.train(1)

    def both_go_back(self):
        """The two runs cut off saves of the same names, and the one above changes its mind."""
        life, host = self.life, self.host
        self.do(life, life.train, 2)
        self.do(host, self.catch_up)
        self.go_back(life)
        line, left = host.trainer.line, self.go_back(host)
        if left and host.trainer.forgets and self.rng.random() < 0.7:
            self.do(host, host.return_to, left, line)
        else:
            self.above()
        self.do(life, life.train, 1)

    def rot_in_the_trash(self):
        """A damaged save is away while its namesake passes a check."""
        life, other = self.rng.sample(self.life.lives, 2)
        self.do(life, life.rot)
        self.do(life, life.repair, life.truth().latest)
        self.do(other, self.verify, other)
        self.do(life, life.undo)

    def live(self):
        life = self.life
        own, stories = life.moves(), [self.late_undo] * 2
        if self.host:
            stories += [*[self.above] * 4, *[self.both_go_back] * 2, self.rot_in_the_trash]
        moves = [lambda move=move: self.do(life, move) for move in self.rng.sample(own, 12)]
        moves += stories
        self.begin()
        for move in self.rng.sample(moves, len(moves)):
            move()
            life.check()
            assert life.way_out() is not None
        for one in life.lives:
            self.do(one, one.ends_well)
