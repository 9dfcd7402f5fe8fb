"""Kits on a file system without RENAME_EXCHANGE, hard links or chown."""

import shutil

from support import BUILD


def test_rotation_needs_only_plain_rename(federation, fedmq, tmp_path):
    federation.start_broker()
    kit = federation.get_kit_path("a")
    old_kit = shutil.copy(kit, tmp_path / "old.kit")
    expected_paths = sorted([*kit.parent.iterdir(), kit.with_suffix(".kit.receipts")])
    env = {"LD_PRELOAD": BUILD / "faults_fuse.so", "ASAN_OPTIONS": "verify_asan_link_order=0"}
    fedmq("site", "rotate", "--kit", kit, env=env)
    fedmq("status", "--kit", kit)
    assert "refused" in fedmq("status", "--kit", old_kit, code=1).stderr
    assert sorted(kit.parent.iterdir()) == expected_paths
