from cudnn_srelu.cli import main

raise SystemExit(main())
