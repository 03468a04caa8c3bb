from nbcluster.launch.node import main

main()
