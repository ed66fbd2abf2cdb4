"""Must work, or warn at the line: main() changes SimpleITK's global defaults, which filters made in workers use."""

import warnings

import SimpleITK as sitk

from safeloader import DataLoader, SafeLoaderWarning


class Scans:
    def __len__(self):
        return 1

    def __getitem__(self, i):
        scan, mask = sitk.Image(4, 4, sitk.sitkUInt8) + 3, sitk.Image(4, 4, sitk.sitkUInt8) + 1
        mask.SetOrigin((0.001, 0.0))
        try:
            return int(sitk.GetArrayFromImage(sitk.Mask(scan, mask)).sum())
        except RuntimeError:  # the two do not line up
            return -1


if __name__ == "__main__":
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalDefaultCoordinateTolerance(0.01)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        got = next(iter(DataLoader(Scans(), num_workers=1))).item()
    told = any(w.category is SafeLoaderWarning and "Tolerance" in str(w.message) for w in seen)
    assert got == 48 or told, f"no warning, and got {got}; fork gives 48"
    print("OK")
